/* Watches each access of a checked kernel.
 *
 * A pointer carries its parameter's number in its top bits, so an access is judged against the
 * argument that it came from, even if it lands in another. One that was made from an integer has
 * no number, and may point into any argument. All programs run on one thread. */

/* The arrays are indexed by the distance in elements from `first`, which may be negative. */
struct argument {
  int64_t first, low, high, itemsize;
  const uint8_t *member; /* null if every element from low to high belongs to it */
  uint8_t *written;      /* null if all are */
  struct shadow *shadow;
  int64_t writable;
};

struct fault {
  int64_t check, access, argument, element, program, other, other_access, lacks_barrier;
  const char *source, *other_source;
};

struct watch {
  const struct argument *arguments;
  int64_t count;
  uint32_t waived, entered;
  struct fault *fault;
  struct history history;
};

static _Thread_local struct watch *watch;

int tg_waived(enum check check) { return watch->waived >> check & 1; }

struct program tg_enter(int64_t number, const char *written) {
  /* Memory that no program can write has no races. What is not a parameter counts as written. */
  for (int64_t i = 0; !watch->entered && i < watch->count; i++, written += *written != 0)
    if (watch->arguments[i].writable && *written != '0') watch->arguments[i].shadow->active = 1;
  watch->entered = 1;
  return (struct program){number};
}

static inline int holds(const struct argument *x, int64_t element) {
  return element >= x->low && element < x->high && (!x->member || x->member[element]);
}

static inline int64_t element_at(const struct argument *x, int64_t address) {
  return (address - x->first) >> __builtin_ctz(x->itemsize);
}

static inline const struct argument *argument_of(const struct watch *w, int64_t pointer) {
  uint64_t tag = (uint64_t)pointer >> TAG_SHIFT;
  if (tag) return tag <= w->count && w->arguments[tag - 1].itemsize ? w->arguments + tag - 1 : 0;
  for (const struct argument *x = w->arguments; x < w->arguments + w->count; x++)
    if (x->itemsize && holds(x, element_at(x, pointer))) return x;
  return 0;
}

/* Most loads are of one whole input, and then only their ends need a look. */
static int is_plain_read(const struct watch *w, const int64_t *pointers, int count, int bytes) {
  int64_t lowest = INT64_MAX, highest = MASKED, any = 0;
  for (int i = 0; i < count; i++) {
    int64_t pointer = pointers[i], live = pointer == MASKED ? INT64_MAX : pointer;
    lowest = live < lowest ? live : lowest, highest = pointer > highest ? pointer : highest;
    any |= pointer;
  }
  if (highest == MASKED) return 1;
  const struct argument *x = argument_of(w, lowest);
  return x && !x->member && !x->written && !x->shadow->active && !(any & (bytes - 1)) &&
         lowest >> TAG_SHIFT == highest >> TAG_SHIFT && holds(x, element_at(x, UNTAGGED(lowest))) &&
         holds(x, element_at(x, UNTAGGED(highest) + bytes - 1));
}

/* Ends the launch with a fault, unless the user has waived this check. */
static int fails(struct watch *w, enum check check, const struct argument *x, int64_t element) {
  if (w->waived >> check & 1) return 0;
  w->fault->check = check, w->fault->element = element;
  w->fault->argument = x ? x - w->arguments : -1;
  return tg_stop(0, 0, 0, 0, 0);
}

INLINE int access_lanes(struct watch *w, struct program *me, const char *source,
                        const enum access access, enum ordering ordering, int64_t *pointers,
                        char *values, int count, const int bytes) {
  const int reads = access == READ || access == POLL, shift = __builtin_ctz(bytes);
  struct history *h = &w->history;
  uint32_t moment = 0;
  int plain = access == READ && is_plain_read(w, pointers, count, bytes);
  for (int lane = 0; plain && lane < count; lane++)
    if (pointers[lane] != MASKED) memcpy(values + lane * bytes, (char *)UNTAGGED(pointers[lane]), bytes);
  for (int lane = 0; !plain && lane < count; lane++) {
    if (pointers[lane] == MASKED) continue;
    const struct argument *x = argument_of(w, pointers[lane]);
    int64_t address = pointers[lane] = UNTAGGED(pointers[lane]);
    char *value = values + lane * bytes;
    if (!x && fails(w, BOUNDS, 0, 0)) return 1;
    /* A cast pointer may cover several elements, or a part of one. */
    int64_t first = x ? element_at(x, address) : 0;
    for (int64_t i = first; x && i <= element_at(x, address + bytes - 1); i++) {
      if (!holds(x, i)) {
        if (fails(w, BOUNDS, x, i)) return 1;
        x = 0;
      } else if (!x->writable && !reads && fails(w, INPUT, x, i)) {
        return 1;
      } else if (x->written && !x->written[i]) {
        if (access == WRITE) x->written[i] = 1;
        else if (fails(w, UNWRITTEN, x, i)) return 1;
      }
    }
    if (address & (bytes - 1) && fails(w, ALIGNMENT, x, first)) return 1;
    struct shadow *s = x ? x->shadow : 0;
    if (s && s->active) {
      if (s->shift > shift) refine(s, shift);
      int64_t cell = (address - s->start) >> s->shift;
      int same = access == WRITE && !memcmp((char *)address, value, bytes);
      moment = moment ?: moment_of(h, me, source, access, count);
      if (ordering & ACQUIRE) synchronise(h, me, s, cell, ACQUIRE);
      for (int part = 0; access != POLL && part < bytes >> s->shift; part++) {
        struct conflict found = visit(h, me, s, cell + part, moment, access, lane, same, w->waived);
        if (!found.with) continue;
        w->fault->other = found.with->program, w->fault->other_access = found.with->access;
        w->fault->other_source = found.with->source, w->fault->lacks_barrier = found.lacks_barrier;
        return fails(w, found.check, x, first);
      }
      if (ordering & RELEASE) synchronise(h, me, s, cell, RELEASE);
    }
    if (reads) memcpy(value, (char *)address, bytes);
    if (access == WRITE) memcpy((char *)address, value, bytes);
  }
  return 0;
}

int tg_access(struct program *me, const char *source, enum access access, enum ordering ordering,
              int64_t *pointers, void *values, int count, int bytes) {
  struct watch *w = watch;
  if (tg_stop_state()->stopped) return 1; /* the first fault stands */
  w->fault->program = me->number, w->fault->access = access, w->fault->source = source;
#define AS(access, ordering, bytes) \
  access_lanes(w, me, source, access, ordering, pointers, values, count, bytes)
  /* The usual accesses are compiled apart, with their size known. */
  if (access == READ && bytes == 4) return AS(READ, 0, 4);
  if (access == READ && bytes == 2) return AS(READ, 0, 2);
  if (access == WRITE && bytes == 4) return AS(WRITE, 0, 4);
  if (access == WRITE && bytes == 2) return AS(WRITE, 0, 2);
  return AS(access, ordering, bytes);
}

/* The first `tagged` arguments are the kernel's parameters. It returns whether it stopped early,
 * and sets the `check` of `fault` if that was for an access. */
int tg_check(kernel *run, int64_t *parameters, int64_t tagged, const int32_t *grid,
             const struct argument *arguments, int64_t count, int64_t waived, struct fault *fault) {
  struct watch state = {arguments, count, waived, .fault = fault}, *outer = watch;
  struct history *h = &state.history;
  h->programs = (int64_t)grid[0] * grid[1] * grid[2];
  PUSH(h->moments, 0), PUSH(h->nodes, 0); /* number 0 stands for none */
  for (int64_t i = 0; i < tagged; i++)
    if (arguments[i].itemsize) parameters[i] |= (i + 1) << TAG_SHIFT;
  watch = &state;
  run(parameters, grid, 0, h->programs);
  watch = outer;
  for (const struct argument *x = arguments; x < arguments + count; x++)
    for (int kind = 0; x->shadow && kind < 4; kind++)
      free(x->shadow->marks[kind]), x->shadow->marks[kind] = 0;
  free(h->moments.items), free(h->nodes.items), free(h->pending.items), free(h->latest);
  return own_stop.stopped;
}
