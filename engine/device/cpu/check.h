/* What a kernel calls in checked mode. See check.c, races.c and loose.c. */

#pragma once

/* In the order of `CHECKS` in watch.py. */
enum check {
  BOUNDS, ALIGNMENT, INPUT, UNWRITTEN, RACE, LANE_RACE, READ_BACK, ASSUME, HINT, ASSERT, GATHER, DIVISION
};

enum access { READ, WRITE, ATOMIC_ACCESS, POLL };

/* What an atomic does for the order of other accesses. */
enum ordering { ACQUIRE = 1, RELEASE = 2 };

/* A pointer carries its parameter's number from this bit up. */
#define TAG_SHIFT 48
#define UNTAGGED(pointer) ((pointer) & (((int64_t)1 << TAG_SHIFT) - 1))
#define MASKED (-__INT64_MAX__ - 1) /* in place of the pointer of a lane that is masked */

/* Where a program stands. */
struct program {
  uint32_t number;
  uint32_t clock;   /* counts the ops at which its lanes meet, and its releases */
  uint32_t barrier; /* the clock after its last barrier */
  uint32_t seen;    /* the node that leads to all that it has acquired */
};

static inline void tg_barrier(struct program *me) { me->barrier = ++me->clock; }

/* `written` has a "1" for each parameter that the kernel may write through. */
struct program tg_enter(int64_t number, const char *written);

/* Checks the access of a tile, and returns whether it has a fault. A load or a store is then made,
 * to or from `values`. For an atomic, `pointers` are left as real addresses. */
int tg_access(struct program *me, const char *source, enum access access, enum ordering ordering,
              int64_t *pointers, void *values, int count, int bytes);

int tg_waived(enum check check);

/* Dots whose operands have lost what TF32 loses, in one product or in three. */
product tg_dot_tf32, tg_dot_tf32x3;
