// A slot is where the forwarder of the named function jumps to. Each table of
// them ends with a null name.
typedef struct {
  const char *name;
  void **target;
} slot;

const slot *driver_slots(void), *nvrtc_slots(void), *cublas_slots(void), *nccl_slots(void);
