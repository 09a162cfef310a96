// A plugin that makes QEMU print how many instructions a program ran.
// Distributions do not ship the plugins' header, so the little that is used is declared here.
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

typedef uint64_t plugin_id;
struct block;
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned cpu, void *), int flags, void *);
void qemu_plugin_register_atexit_cb(plugin_id, void (*)(plugin_id, void *), void *);
size_t qemu_plugin_tb_n_insns(const struct block *);

int qemu_plugin_version = PLUGIN_VERSION;

static _Atomic uint64_t instructions;

static void ran(unsigned cpu, void *length) { instructions += (uintptr_t)length; }

static void translated(plugin_id id, struct block *block) {
	qemu_plugin_register_vcpu_tb_exec_cb(block, ran, 0, (void *)qemu_plugin_tb_n_insns(block));
}

static void ended(plugin_id id, void *unused) { fprintf(stderr, "instructions %" PRIu64 "\n", (uint64_t)instructions); }

int qemu_plugin_install(plugin_id id, const void *info, int argc, char **argv) {
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
	qemu_plugin_register_atexit_cb(id, ended, NULL);
	return 0;
}
