/* Runs launches on all cores.
 *
 * A grid is cut into ranges. Each thread, the caller among them, takes small shares from a range of
 * its own, whose data its cache may hold from the last launch, and then from the others. The caller
 * waits only for shares that were taken, so a worker that is asleep or has no core delays nothing. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef void kernel(const int64_t *parameters, const int32_t *grid, int64_t first, int64_t end);

/* How long a worker looks for work before it sleeps. Waking it costs more than a small launch. */
#define PATIENCE_NS 300000
#define MOST_RANGES 8 /* every thread looks at each */
/* Enough that a few long programs among many short ones fall into different shares. */
#define SHARES_PER_THREAD 256

static struct {
  pthread_mutex_t owner, bed;
  pthread_cond_t alarm;
  int threads, ranges, started;
  atomic_int sleepers;
  kernel *run;
  const int64_t *parameters;
  const int32_t *grid;
  struct stop *stop;
  int64_t programs, share;
  _Atomic uint64_t launches;
  /* A range's next share is in the low half, and its end in the high half. */
  struct { _Alignas(64) _Atomic uint64_t shares; } left[MOST_RANGES];
  _Alignas(64) _Atomic int64_t unfinished;
} pool;

static pthread_key_t scratch_key;

static _Thread_local struct scratch {
  uint64_t size;
  void *memory;
} scratch;

static void *obtained(void *memory) {
  if (memory) return memory;
  fputs("tilegrad: out of memory while running a kernel\n", stderr);
  abort();
}

/* Memory for a program's tiles, which may be too large for a stack. */
void *tg_scratch(uint64_t bytes) {
  if (bytes > scratch.size) {
    free(scratch.memory);
    scratch.size = (bytes + 63) / 64 * 64;
    scratch.memory = obtained(aligned_alloc(64, scratch.size));
    pthread_setspecific(scratch_key, scratch.memory);
  }
  return scratch.memory;
}

int tg_poll(void);

static void work(int thread) {
  int64_t done = 0;
  for (int i = 0; i < pool.ranges; i++) {
    _Atomic uint64_t *range = &pool.left[(thread + i) % pool.ranges].shares;
    for (uint64_t shares = *range; (uint32_t)shares < shares >> 32;) {
      if (!atomic_compare_exchange_weak(range, &shares, shares + 1)) continue;
      /* Only now is the launch known to last, so only now may it be read. */
      int64_t first = (uint32_t)shares++ * pool.share, end = first + pool.share;
      if (thread) workers_stop = pool.stop;
      if (!pool.stop->stopped)
        pool.run(pool.parameters, pool.grid, first, end < pool.programs ? end : pool.programs);
      done++;
    }
  }
  if (done) pool.unfinished -= done;
}

static void relax(unsigned spins) {
  if (spins % 64 == 63) sched_yield(); /* another process may need this core */
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static void *worker(void *thread) {
  for (;;) {
    uint64_t seen = pool.launches;
    work((intptr_t)thread);
    int64_t deadline = now_ns() + PATIENCE_NS;
    for (unsigned spins = 0; pool.launches == seen && now_ns() < deadline; spins++) relax(spins);
    if (pool.launches != seen) continue;
    pthread_mutex_lock(&pool.bed);
    pool.sleepers++;
    if (pool.launches == seen) pthread_cond_wait(&pool.alarm, &pool.bed);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.bed);
  }
}

static void start_workers(void) {
  sigset_t all, before; /* signals are for the interpreter's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  for (intptr_t i = 1; i < pool.threads && !pthread_create(&thread, NULL, worker, (void *)i); i++)
    pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pool.started = 1;
}

/* A forked child has none of the workers, and may have been cut off from a launch under way. */
static void reset(void) {
  pthread_mutex_init(&pool.owner, NULL);
  pthread_mutex_init(&pool.bed, NULL);
  pthread_cond_init(&pool.alarm, NULL);
  pool.started = 0, pool.sleepers = 0, pool.unfinished = 0;
  for (int i = 0; i < MOST_RANGES; i++) pool.left[i].shares = 0;
}

void tg_start(int threads) {
  pool.threads = threads, pool.ranges = threads < MOST_RANGES ? threads : MOST_RANGES;
  reset();
  pthread_key_create(&scratch_key, free);
  pthread_atfork(NULL, NULL, reset);
}

/* This and tg_run return whether they stopped early. */
int tg_launch(kernel *run, const int64_t *parameters, const int32_t *grid) {
  int64_t programs = (int64_t)grid[0] * grid[1] * grid[2];
  /* If another thread's launch has the workers, this one runs beside it. */
  if (programs <= 1 || pool.threads == 1 || pthread_mutex_trylock(&pool.owner)) {
    run(parameters, grid, 0, programs);
    return own_stop.stopped;
  }
  if (!pool.started) start_workers();
  pool.run = run, pool.parameters = parameters, pool.grid = grid, pool.programs = programs;
  pool.stop = &own_stop, own_stop.looping = 0;
  pool.share = 1 + programs / (SHARES_PER_THREAD * pool.threads);
  int64_t shares = (programs + pool.share - 1) / pool.share;
  pool.unfinished = shares;
  for (int i = 0; i < pool.ranges; i++)
    pool.left[i].shares = shares * (i + 1) / pool.ranges << 32 | shares * i / pool.ranges;
  pool.launches++;
  if (pool.sleepers) {
    pthread_mutex_lock(&pool.bed);
    pthread_cond_broadcast(&pool.alarm);
    pthread_mutex_unlock(&pool.bed);
  }
  work(0);
  for (unsigned spins = 0; pool.unfinished; spins++) {
    relax(spins);
    if (own_stop.looping) tg_poll();
  }
  pthread_mutex_unlock(&pool.owner);
  return own_stop.stopped;
}

/* A launch of a few programs is timed on one thread at first. If it is quicker than calling the
 * workers would be, it stays there. `mode` counts the tries, and is then one of these. */
enum { TRIES = 3, SHARED = TRIES, ALONE };
#define FEW_PROGRAMS 16
#define QUICK_NS 20000

static void launch(kernel *run, const int64_t *parameters, const int32_t *grid, int64_t *mode) {
  int64_t programs = (int64_t)grid[0] * grid[1] * grid[2], tries = *mode;
  if (tries == ALONE) return run(parameters, grid, 0, programs);
  if (tries == SHARED || programs > FEW_PROGRAMS) return (void)tg_launch(run, parameters, grid);
  int64_t start = now_ns();
  run(parameters, grid, 0, programs);
  int64_t taken = now_ns() - start;
  *mode = taken < QUICK_NS ? ALONE : taken > 50 * QUICK_NS ? SHARED : tries + 1;
}

/* Runs a list of launches that ends with a zero. Each is a kernel, a grid, a mode, a count, and
 * that many parameters: a slot, or -1 for none, and a number to add to what the slot holds. */
int tg_run(int64_t *code, const int64_t *slots) {
  while (*code && !own_stop.stopped) {
    kernel *run = (kernel *)code[0];
    int32_t grid[3] = {code[1], code[2], code[3]};
    int64_t *mode = code + 4, count = code[5], parameters[count + 1];
    code += 6;
    for (int64_t i = 0; i < count; i++, code += 2)
      parameters[i] = (code[0] < 0 ? 0 : slots[code[0]]) + code[1];
    launch(run, parameters, grid, mode);
  }
  return own_stop.stopped;
}
