// Preloaded, it sets a process's wall clock CLOCK_AHEAD seconds ahead. Namespaces cannot do that.
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long ahead;

__attribute__((constructor)) static void read_setting(void) { ahead = atol(getenv("CLOCK_AHEAD")); }

int clock_gettime(clockid_t clock, struct timespec *now) {
  int failed = syscall(SYS_clock_gettime, clock, now);
  if (!failed && clock == CLOCK_REALTIME) now->tv_sec += ahead;
  return failed;
}
