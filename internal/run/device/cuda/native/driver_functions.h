// The driver functions that Lockstep calls, other than the two that forward.c
// names. A driver that lacks one is refused when it is opened. cuda.h turns the
// names into their versioned forms.
#define DRIVER_FUNCTIONS(X) \
  X(cuCtxGetStreamPriorityRange) X(cuCtxPopCurrent) X(cuCtxPushCurrent) X(cuDeviceGet) X(cuDeviceGetAttribute) \
  X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxRetain) \
  X(cuDeviceTotalMem) X(cuDriverGetVersion) X(cuEventCreate) X(cuEventDestroy) X(cuEventQuery) X(cuEventRecord) \
  X(cuGetErrorName) X(cuLaunchKernel) X(cuMemAlloc) X(cuMemAllocHost) X(cuMemFree) X(cuMemFreeHost) X(cuMemGetInfo) \
  X(cuMemcpyDtoHAsync) X(cuMemcpyHtoDAsync) X(cuMemsetD8Async) X(cuModuleGetFunction) X(cuModuleLoadData) \
  X(cuModuleUnload) X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamWaitEvent)

// The others that gorgonia.org/cu v0.9.6 refers to. They only have to link.
#define UNCALLED_FUNCTIONS(X) \
  X(cuArray3DCreate) X(cuArray3DGetDescriptor) X(cuArrayCreate) X(cuArrayDestroy) X(cuArrayGetDescriptor) \
  X(cuCtxCreate) X(cuCtxDestroy) X(cuCtxDisablePeerAccess) X(cuCtxEnablePeerAccess) X(cuCtxGetApiVersion) \
  X(cuCtxGetCacheConfig) X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxGetFlags) X(cuCtxGetLimit) \
  X(cuCtxGetSharedMemConfig) X(cuCtxResetPersistingL2Cache) X(cuCtxSetCacheConfig) X(cuCtxSetCurrent) \
  X(cuCtxSetLimit) X(cuCtxSetSharedMemConfig) X(cuCtxSynchronize) X(cuDeviceCanAccessPeer) \
  X(cuDeviceGetP2PAttribute) X(cuDeviceGetUuid) X(cuDevicePrimaryCtxGetState) X(cuDevicePrimaryCtxReset) \
  X(cuDevicePrimaryCtxSetFlags) X(cuEventSynchronize) X(cuFuncGetAttribute) X(cuFuncSetCacheConfig) \
  X(cuFuncSetSharedMemConfig) X(cuGraphAddChildGraphNode) X(cuGraphAddDependencies) X(cuGraphAddEmptyNode) \
  X(cuGraphAddHostNode) X(cuGraphAddKernelNode) X(cuGraphAddMemcpyNode) X(cuGraphAddMemsetNode) X(cuGraphClone) \
  X(cuGraphCreate) X(cuGraphDestroy) X(cuGraphDestroyNode) X(cuGraphExecDestroy) X(cuGraphGetEdges) X(cuLinkAddData) \
  X(cuLinkAddFile) X(cuLinkComplete) X(cuLinkCreate) X(cuLinkDestroy) X(cuMemAdvise) X(cuMemAllocManaged) \
  X(cuMemAllocPitch) X(cuMemGetAddressRange) X(cuMemPrefetchAsync) X(cuMemcpy) X(cuMemcpy2D) X(cuMemcpy2DAsync) \
  X(cuMemcpy2DUnaligned) X(cuMemcpy3D) X(cuMemcpy3DAsync) X(cuMemcpy3DPeer) X(cuMemcpy3DPeerAsync) X(cuMemcpyAsync) \
  X(cuMemcpyAtoA) X(cuMemcpyAtoD) X(cuMemcpyAtoH) X(cuMemcpyAtoHAsync) X(cuMemcpyDtoA) X(cuMemcpyDtoD) \
  X(cuMemcpyDtoDAsync) X(cuMemcpyDtoH) X(cuMemcpyHtoA) X(cuMemcpyHtoAAsync) X(cuMemcpyHtoD) X(cuMemcpyPeer) \
  X(cuMemcpyPeerAsync) X(cuMemsetD16) X(cuMemsetD16Async) X(cuMemsetD2D16) X(cuMemsetD2D16Async) X(cuMemsetD2D32) \
  X(cuMemsetD2D32Async) X(cuMemsetD2D8) X(cuMemsetD2D8Async) X(cuMemsetD32) X(cuMemsetD32Async) X(cuMemsetD8) \
  X(cuModuleGetGlobal) X(cuModuleGetSurfRef) X(cuModuleGetTexRef) X(cuModuleLoad) X(cuModuleLoadDataEx) \
  X(cuModuleLoadFatBinary) X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags) X(cuPointerGetAttribute) X(cuPointerSetAttribute) \
  X(cuStreamAttachMemAsync) X(cuStreamCreate) X(cuStreamGetFlags) X(cuStreamGetPriority) X(cuStreamSynchronize) \
  X(cuStreamWaitValue32) X(cuStreamWriteValue32) X(cuSurfRefGetArray) X(cuSurfRefSetArray) X(cuTexRefGetAddress) \
  X(cuTexRefGetAddressMode) X(cuTexRefGetArray) X(cuTexRefGetBorderColor) X(cuTexRefGetFilterMode) \
  X(cuTexRefGetFlags) X(cuTexRefGetFormat) X(cuTexRefGetMaxAnisotropy) X(cuTexRefSetAddress) X(cuTexRefSetAddress2D) \
  X(cuTexRefSetAddressMode) X(cuTexRefSetArray) X(cuTexRefSetBorderColor) X(cuTexRefSetFilterMode) \
  X(cuTexRefSetFlags) X(cuTexRefSetFormat) X(cuTexRefSetMaxAnisotropy) X(cuTexRefSetMipmapFilterMode) \
  X(cuTexRefSetMipmapLevelBias) X(cuTexRefSetMipmapLevelClamp)
