/* Runs programs that wait for one another, as coroutines that take turns on one thread. */

#include <ucontext.h>

#define STACK_BYTES (256 << 10)
/* No GPU holds more programs at once: 32 on each of a B200's 148 multiprocessors. */
#define MOST_RESIDENT 4736
/* This many turns in a row in which no program sees memory change are a deadlock. */
#define MOST_IDLE_TURNS 200000

struct task {
  ucontext_t context;
  struct scratch scratch;
  int64_t program;
  const char *source; /* where it waits, or null once it has finished */
  struct task *next;
  _Alignas(64) char stack[STACK_BYTES];
};

struct turns {
  ucontext_t context;
  kernel *run;
  const int64_t *parameters;
  const int32_t *grid;
  struct task *running;
  int64_t idle, busy;
};

static _Thread_local struct turns *turns;

/* Ends a turn of a loop that waits. `changed` says that it read other values than the last time,
 * and `may_end` that it counts its tries. Returns whether the launch is to end. */
int tg_wait(const char *source, int changed, int may_end) {
  turns->idle = changed || may_end ? 0 : turns->idle + 1;
  if (changed && ++turns->busy % 1024) return 0;
  turns->running->source = source;
  swapcontext(&turns->running->context, &turns->context);
  return tg_stop_state()->stopped;
}

/* Called now and then by any `while` loop. Returns whether the launch is to end. */
int tg_poll(void) {
  if (turns) return tg_wait("", 0, 1); /* Python must not run on a coroutine's stack */
  struct scratch held = scratch; /* a handler may launch kernels of its own */
  scratch = (struct scratch){0};
  int stopped = mind_signals();
  free(scratch.memory);
  scratch = held;
  pthread_setspecific(scratch_key, scratch.memory);
  return stopped;
}

static void task_main(void) {
  struct task *task = turns->running;
  turns->run(turns->parameters, turns->grid, task->program, task->program + 1);
  task->source = 0, turns->idle = 0;
}

/* Returns whether the task waits. */
static int take_turn(struct turns *state, struct task *task) {
  struct scratch held = scratch;
  turns = state, state->running = task, scratch = task->scratch;
  swapcontext(&state->context, &task->context);
  turns = 0, task->scratch = scratch, scratch = held;
  pthread_setspecific(scratch_key, scratch.memory);
  return task->source != 0;
}

static void push(struct task **list, struct task *task) { task->next = *list, *list = task; }

static struct task *pop(struct task **list) {
  struct task *task = *list;
  if (task) *list = task->next;
  return task;
}

void tg_take_turns(const char *name, kernel *run, const int64_t *parameters, const int32_t *grid) {
  struct turns state = {.run = run, .parameters = parameters, .grid = grid};
  struct task *waiting = 0, *spare = 0, *task;
  int64_t programs = (int64_t)grid[0] * grid[1] * grid[2], started = 0, resident = 0;
  while ((started < programs || waiting) && !tg_poll()) {
    /* Programs start in order, until one ends without waiting. */
    for (int waits = 1; waits && started < programs && resident < MOST_RESIDENT;) {
      if (!(task = pop(&spare))) {
        task = obtained(aligned_alloc(64, sizeof *task));
        task->scratch = (struct scratch){0};
      }
      getcontext(&task->context);
      task->context.uc_stack = (stack_t){.ss_sp = task->stack, .ss_size = STACK_BYTES};
      task->context.uc_link = &state.context, task->program = started++;
      makecontext(&task->context, task_main, 0);
      resident += waits = take_turn(&state, task);
      push(waits ? &waiting : &spare, task);
    }
    for (struct task **link = &waiting; (task = *link);) {
      if (take_turn(&state, task)) link = &task->next;
      else push(&spare, pop(link)), resident--;
    }
    if (waiting && state.idle > MOST_IDLE_TURNS)
      tg_stop(name, grid, waiting->program, waiting->source,
              started < programs
                  ? "waits for a program that cannot start, as no GPU holds so many at once: a deadlock"
                  : "waits for a change in memory that no program is left to make: a deadlock");
  }
  while ((task = pop(&waiting)) || (task = pop(&spare))) free(task->scratch.memory), free(task);
}
