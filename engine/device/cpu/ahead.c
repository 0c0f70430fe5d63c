/* Keeps memory busy while a program computes, as a GPU does by running other programs meanwhile.
 *
 * A tile that is dense in memory is taken for part of a stream, which the next turn or the next
 * program will go on with. The routines that take long prefetch a few of those lines as they go.
 * A wrong guess changes no result. */

#include "prelude.h"

#define LINE 64
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2) /* into L2 */
#define SPARSEST 4 /* a dense tile's extent, over its bytes */
#define STREAMS 8

static _Thread_local struct {
  pointer at[STREAMS], end[STREAMS];
  uint8_t pending; /* a bit for each stream */
} ahead;

/* A kernel's load or store of this number is about to move a tile that lies from `low` to `high`. */
void tg_expect(int access, pointer low, pointer high, int bytes) {
  int stream = access % STREAMS;
  if (high <= low || high - low > SPARSEST * bytes) return;
  pointer *at = &ahead.at[stream], end = ahead.end[stream] = high + (high - low);
  if (*at < high || *at >= end + bytes) *at = high;
  ahead.pending |= (*at < end) << stream;
}

INLINE void prefetch(int lines) {
  if (!ahead.pending) return;
  int stream = __builtin_ctz(ahead.pending);
  pointer at = ahead.at[stream];
  for (int i = 0; i < lines; i++, at += LINE) PREFETCH(at);
  ahead.at[stream] = at;
  if (at >= ahead.end[stream]) ahead.pending ^= 1 << stream;
}
