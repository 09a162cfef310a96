// NVRTC: keeps each source in STANDIN_KERNELS, where the real compiler is
// later pointed at it, and has g++ build it for the host.
#include <dlfcn.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iterator>
#include <vector>

#include "standin.h"

using namespace standin;

struct _nvrtcProgram { std::string source, log, image; };

namespace {

std::string own_folder() {
  Dl_info info;
  dladdr((void *)nvrtcVersion, &info);
  const std::string path = info.dli_fname;
  return path.substr(0, path.rfind('/'));
}

bool run(std::vector<std::string> command, const std::string &log) {
  std::vector<char *> argv;
  for (auto &word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 2, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0644);
  pid_t child;
  if (posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ)) die("g++ is needed");
  posix_spawn_file_actions_destroy(&actions);
  int status;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
  return status == 0;
}

bool build(const std::string &source, const std::string &stem) {
  const std::string before = "__launch_bounds__(THREADS) ";
  const size_t start = source.find(before) + before.size();
  const std::string name = source.substr(start, source.find('(', start) - start);
  const bool barriers = source.find("__syncthreads", start) != std::string::npos;
  std::ofstream(stem + ".cu") << source;
  std::ofstream(stem + ".cc") << "#include \"kernel_host.h\"\n" << source << "STANDIN_EXPORT(" << name << ", " << barriers << ")\n";
  return run({"g++", "-std=c++17", "-O1", "-pipe", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", "-fvisibility=hidden", "-fPIC", "-shared",
              "-nostdlib", "-fno-use-linker-plugin", "-I", own_folder(), stem + ".cc", "-o", stem + ".part"}, stem + ".log") &&
         rename((stem + ".part").c_str(), (stem + ".so").c_str()) == 0;
}

}  // namespace

extern "C" {

nvrtcResult nvrtcVersion(int *major, int *minor) { return *major = RELEASE, *minor = 999, NVRTC_SUCCESS; }

nvrtcResult nvrtcGetNumSupportedArchs(int *count) { return *count = 3, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int *archs) { return archs[0] = RELEASE < 13 ? 70 : 75, archs[1] = 80, archs[2] = 90, NVRTC_SUCCESS; }

const char *nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR_COMPILATION"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram *program, const char *source, const char *, int, const char *const *, const char *const *) {
  return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program) { return delete *program, NVRTC_SUCCESS; }

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int options, const char *const *option) {
  if (options < 1 || option[0] != "--gpu-architecture=sm_" + std::to_string(arch())) return NVRTC_ERROR_INVALID_OPTION;
  if (setting("STANDIN_KERNELS").empty()) die("STANDIN_KERNELS is not set");
  count(kCompilations, 1);
  const std::string stem = setting("STANDIN_KERNELS") + "/" + std::to_string(std::hash<std::string>{}(program->source));
  const int lock = open((stem + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0644);  // ranks share the work
  flock(lock, LOCK_EX);
  const bool built = access((stem + ".so").c_str(), F_OK) == 0 || build(program->source, stem);
  close(lock);
  std::ifstream log(stem + ".log");
  program->log.assign(std::istreambuf_iterator<char>(log), {});
  program->image = kImageMark + stem + ".so";
  return built ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size) { return *size = program->log.size() + 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log) { return strcpy(log, program->log.c_str()), NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size) { return *size = program->image.size() + 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *image) {
  return memcpy(image, program->image.c_str(), program->image.size() + 1), NVRTC_SUCCESS;
}

}  // extern "C"
