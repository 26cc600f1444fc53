/* Runs a command under a seccomp filter that kills it for the system calls of newer uprobes,
 * as a container's does for any call that it does not know. With --no-tracing, the filter also
 * refuses the calls that trace or read another process. Usage: confine [--no-tracing] COMMAND... */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { URETPROBE = 335, UPROBE = 336 };

#define ON_CALL(number, action)                      \
  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), \
      BPF_STMT(BPF_RET | BPF_K, action)

int main(int argc, char **argv) {
  int no_tracing = argc > 1 && strcmp(argv[1], "--no-tracing") == 0;
  unsigned tracing = no_tracing ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_ALLOW;
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      ON_CALL(URETPROBE, SECCOMP_RET_KILL_PROCESS),
      ON_CALL(UPROBE, SECCOMP_RET_KILL_PROCESS),
      ON_CALL(SYS_bpf, tracing),
      ON_CALL(SYS_perf_event_open, tracing),
      ON_CALL(SYS_ptrace, tracing),
      ON_CALL(SYS_process_vm_readv, tracing),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  char **command = argv + 1 + no_tracing;
  if (!*command || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) {
    return 1;
  }
  execv(*command, command);
  return 1;
}
