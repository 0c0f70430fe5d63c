/* Finds accesses to one element that nothing puts in order.
 *
 * Between programs, order comes only from an atomic that acquires what another has released, as in
 * a lock or a ticket. Releases and acquires form a graph, which is searched only when two programs
 * touch one element. Within a program, order comes from a barrier, or from being the same lane. */

#include <string.h>

#include "check.h"

#define SEVERAL UINT32_MAX /* lanes */
#define RECENT_MOMENTS 8

/* An access of a tile. Those of one line between two ticks of the clock share a moment. */
struct moment {
  const char *source;
  uint32_t program, clock;
  uint8_t access;
  uint8_t needs_barrier; /* one thread releases for all, so it must wait for the others' stores */
};

/* The last access of one kind to an element, and the first by another program. Zeros for none. */
struct mark {
  uint32_t moment, lane, earlier;
};

/* Marks for the memory of all arguments that overlap, one for each 2^shift bytes. */
struct shadow {
  int64_t start, end, active, shift;
  struct mark *marks[4]; /* by access. The last holds an element's newest release, as its moment */
};

/* A release, or with a clock of 0 an acquire. It comes after both its parents. */
struct node {
  uint32_t program, clock, barrier, parents[2], search;
};

#define LIST(T) struct { T *items; uint32_t count, room; }
#define PUSH(list, ...)                                                                  \
  ({                                                                                     \
    if ((list).count == (list).room) {                                                   \
      (list).room = 2 * (list).room + 64;                                                \
      (list).items = obtained(realloc((list).items, (list).room * sizeof *(list).items)); \
    }                                                                                    \
    (list).items[(list).count] = (__typeof__(*(list).items)){__VA_ARGS__};               \
    (list).count++;                                                                      \
  })

struct history {
  LIST(struct moment) moments;
  LIST(struct node) nodes;
  /* The search of what one program has acquired goes on where its last question left it. */
  LIST(uint32_t) pending;
  uint32_t search, searcher, root;
  struct node *latest; /* by program: the newest release that the search has found */
  int64_t programs;
};

static uint32_t moment_of(struct history *h, const struct program *me, const char *source,
                          enum access access, int count) {
  int needs_barrier = access != READ && count > 1;
  for (uint32_t i = h->moments.count - 1; i && i + RECENT_MOMENTS >= h->moments.count; i--) {
    struct moment *m = h->moments.items + i;
    if (m->source == source && m->program == me->number && m->clock == me->clock &&
        m->access == access && m->needs_barrier == needs_barrier)
      return i;
  }
  return PUSH(h->moments, source, me->number, me->clock, access, needs_barrier);
}

enum order { UNORDERED, LACKS_BARRIER, ORDERED };

/* How a moment of another program stands to the present of this one. */
static enum order order_of(struct history *h, const struct program *me, const struct moment *m) {
  if (!me->seen) return UNORDERED;
  if (!h->latest) h->latest = obtained(calloc(h->programs, sizeof *h->latest));
  if (!h->search || h->searcher != me->number)
    h->search++, h->searcher = me->number, h->root = h->pending.count = 0;
  if (h->root != me->seen) PUSH(h->pending, h->root = me->seen);
  for (struct node *known = h->latest + m->program;;) {
    int found = known->search == h->search && known->clock > m->clock;
    if (found && (!m->needs_barrier || known->barrier > m->clock)) return ORDERED;
    if (!h->pending.count) return found ? LACKS_BARRIER : UNORDERED;
    uint32_t next = h->pending.items[--h->pending.count];
    struct node *node = h->nodes.items + next, *latest = h->latest + node->program;
    if (!next || node->search == h->search) continue;
    node->search = h->search;
    if (latest->search != h->search || latest->clock < node->clock) *latest = *node;
    for (int i = 0; i < 2; i++) PUSH(h->pending, node->parents[i]);
  }
}

static struct mark *marks_of(struct shadow *s, int kind) {
  if (!s->marks[kind])
    s->marks[kind] = obtained(calloc(((s->end - s->start) >> s->shift) + 1, sizeof(struct mark)));
  return s->marks[kind];
}

/* Makes the marks as fine as an access through a pointer that was cast to a narrower type. */
static void refine(struct shadow *s, int shift) {
  int64_t finer = s->shift - shift;
  s->shift = shift;
  for (int kind = 0; kind < 4; kind++) {
    struct mark *coarse = s->marks[kind];
    if (!coarse) continue;
    s->marks[kind] = 0;
    struct mark *fine = marks_of(s, kind);
    for (int64_t i = 0; i <= (s->end - s->start) >> shift; i++) fine[i] = coarse[i >> finer];
    free(coarse);
  }
}

static void synchronise(struct history *h, struct program *me, struct shadow *s, int64_t cell,
                        enum ordering ordering) {
  uint32_t *newest = &marks_of(s, 3)[cell].moment;
  if (ordering & ACQUIRE && *newest) me->seen = PUSH(h->nodes, .parents = {me->seen, *newest});
  if (ordering & RELEASE)
    *newest = PUSH(h->nodes, me->number, ++me->clock, me->barrier, {*newest, me->seen});
}

/* An access that conflicts with the present one. */
struct conflict {
  const struct moment *with;
  enum check check;
  int lacks_barrier;
};

static struct conflict conflict_with(struct history *h, const struct program *me,
                                     const struct mark *mark, enum access access, uint32_t lane,
                                     uint32_t waived) {
  const struct moment *last = h->moments.items + mark->moment;
  for (int i = 0; i <= (mark->earlier != 0) && !(waived >> RACE & 1); i++) {
    const struct moment *m = i ? h->moments.items + mark->earlier : last;
    enum order order = m->program == me->number ? ORDERED : order_of(h, me, m);
    if (order != ORDERED) return (struct conflict){m, RACE, order == LACKS_BARRIER};
  }
  /* A load may be laid out over other threads than a store of the same lanes, or over more. */
  enum check check = access == READ ? READ_BACK : LANE_RACE;
  int unordered =
      access == READ ? last->clock >= me->barrier : last->clock == me->clock && mark->lane != lane;
  unordered &= last->program == me->number && !(waived >> check & 1);
  return (struct conflict){unordered ? last : 0, check};
}

/* Notes an access by one lane. `same` says that it stores the value that is there already. */
static inline struct conflict visit(struct history *h, const struct program *me, struct shadow *s,
                                    int64_t cell, uint32_t moment, enum access access,
                                    uint32_t lane, int same, uint32_t waived) {
  for (int kind = READ; kind <= ATOMIC_ACCESS; kind++) {
    struct mark *mark = s->marks[kind] + cell;
    if (!s->marks[kind] || !mark->moment || (kind == access && (access != WRITE || same))) continue;
    struct conflict found = conflict_with(h, me, mark, access, lane, waived);
    if (found.with) return found;
    if (access == WRITE) *mark = (struct mark){0}; /* what comes after this store comes after it */
  }
  struct mark *mark = marks_of(s, access) + cell;
  if (mark->moment) {
    const struct moment *last = h->moments.items + mark->moment;
    if (last->program != me->number) mark->earlier = mark->earlier ?: mark->moment;
    else if (last->clock == me->clock && mark->lane != lane) lane = SEVERAL;
  }
  mark->moment = moment, mark->lane = lane;
  return (struct conflict){0};
}
