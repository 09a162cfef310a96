// What a kernel built for the host exports, as standin_entry.
struct standin_kernel {
  const char *name;
  void (*run)(unsigned long long *arguments);  // one thread
  unsigned params;
  bool has_barriers;
  // The driver sets the rest.
  unsigned block, thread;
  void (*barrier)();
};
