// A plugin that makes QEMU print how many instructions a program ran after it first
// reached the address START. Distributions do not ship the plugins' header, so the
// little that is used is declared here.
#include <inttypes.h>
#include <stdio.h>

typedef uint64_t plugin_id;
struct block;
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned thread, void *), int flags, void *);
void qemu_plugin_register_atexit_cb(plugin_id, void (*)(plugin_id, void *), void *);
size_t qemu_plugin_tb_n_insns(const struct block *);
uint64_t qemu_plugin_tb_vaddr(const struct block *);

int qemu_plugin_version = PLUGIN_VERSION;

enum { THREADS = 256 };
static uint64_t counts[THREADS], before;

static uint64_t total(void) {
	uint64_t sum = 0;
	for (int thread = 0; thread < THREADS; thread++) sum += counts[thread];
	return sum;
}

static void ran(unsigned thread, void *length) { counts[thread % THREADS] += (uintptr_t)length; }

// A block is translated just before it first runs.
static void translated(plugin_id id, struct block *block) {
	if (before == 0 && qemu_plugin_tb_vaddr(block) == START) before = total();
	qemu_plugin_register_vcpu_tb_exec_cb(block, ran, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void ended(plugin_id id, void *unused) {
	if (before != 0) fprintf(stderr, "instructions %" PRIu64 "\n", total() - before);
}

int qemu_plugin_install(plugin_id id, const void *info, int argc, char **argv) {
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
	qemu_plugin_register_atexit_cb(id, ended, NULL);
	return 0;
}
