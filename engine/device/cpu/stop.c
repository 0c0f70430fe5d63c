/* Ends a launch early: for a fault, or for a signal whose Python handler raises, as Ctrl-C's does. */

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define SIGNAL_INTERVAL_NS 100000000

/* Why a launch ended early. `what` is null if it was for an exception. */
struct stop {
  atomic_int stopped;
  atomic_int looping; /* a worker is in a long loop, so the launching thread should mind signals */
  int64_t program;
  int32_t grid[3];
  const char *kernel, *source, *what;
  void *exception[3];
};

static _Thread_local struct stop own_stop, *workers_stop;

/* That of the launch which this thread is working on. */
struct stop *tg_stop_state(void) { return workers_stop ? workers_stop : &own_stop; }

/* Only the first reason is kept. It returns 1, for the program to return in its turn. */
int tg_stop(const char *kernel, const int32_t *grid, int64_t program, const char *source,
            const char *what) {
  struct stop *stop = tg_stop_state();
  if (atomic_exchange(&stop->stopped, 1)) return 1;
  stop->kernel = kernel, stop->program = program, stop->source = source, stop->what = what;
  for (int axis = 0; grid && axis < 3; axis++) stop->grid[axis] = grid[axis];
  return 1;
}

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* From Python's stable ABI, declared here so that building needs no headers of Python's. */
int PyGILState_Ensure(void), PyErr_CheckSignals(void);
void PyGILState_Release(int), PyErr_Fetch(void **, void **, void **);
void PyErr_Restore(void *, void *, void *);

/* Runs Python's signal handlers, now and then. Returns whether the launch is to end. */
static int mind_signals(void) {
  static _Thread_local int64_t due;
  if (workers_stop) {
    workers_stop->looping = 1;
  } else if (!own_stop.stopped && now_ns() > due) {
    void *exception[3];
    int state = PyGILState_Ensure();
    if (PyErr_CheckSignals()) {
      PyErr_Fetch(exception, exception + 1, exception + 2);
      tg_stop(0, 0, 0, 0, 0);
      for (int i = 0; i < 3; i++) own_stop.exception[i] = exception[i];
    }
    PyGILState_Release(state);
    due = now_ns() + SIGNAL_INTERVAL_NS;
  }
  return tg_stop_state()->stopped;
}

/* Clears the way for the next launch, and raises the handler's exception if there is one. */
void tg_resume(void) {
  void **exception = own_stop.exception;
  if (exception[0]) PyErr_Restore(exception[0], exception[1], exception[2]);
  own_stop = (struct stop){0};
}
