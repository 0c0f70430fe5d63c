/* A stand-in for libcuda.so.1, with just what Triton's loader and launcher call.
 * It runs nothing: launches go to a callback. See driver.py. */

#include <stdatomic.h>
#include <stdint.h>

enum { SUCCESS, INVALID_VALUE, NOT_SUPPORTED = 801 };

struct launch {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
};

/* These are set from Python. With no callback a launch does nothing, which leaves the host's cost. */
int (*sim_launch)(const struct launch *, intptr_t function, void **parameters, int device);
int sim_attributes[64][256];
char sim_error[1024];

static _Thread_local intptr_t context; /* the device's number plus one, or none */
static atomic_intptr_t modules;

#define GIVE(place, value) { *place = value; return SUCCESS; }

int cuCtxGetCurrent(intptr_t *out) GIVE(out, context)
int cuCtxSetCurrent(intptr_t next) GIVE(&context, next)
int cuCtxGetDevice(int *out) GIVE(out, context - 1)
int cuDeviceGet(int *out, int device) GIVE(out, device)
int cuDevicePrimaryCtxRetain(intptr_t *out, int device) GIVE(out, device + 1)
int cuDeviceGetAttribute(int *out, int attribute, int device) GIVE(out, sim_attributes[device][attribute])
int cuDriverGetVersion(int *out) GIVE(out, 13000)
int cuGetErrorString(int error, const char **out) GIVE(out, sim_error)

/* A function's handle holds the device that it was loaded on, in its low byte. */
int cuModuleLoadData(intptr_t *out, const void *image) GIVE(out, ++modules << 8 | (context - 1))
int cuModuleGetFunction(intptr_t *out, intptr_t module, const char *name) GIVE(out, module)
int cuFuncGetAttribute(int *out, int attribute, intptr_t function) GIVE(out, attribute ? 0 : 1024)

int cuLaunchKernelEx(const struct launch *launch, intptr_t function, void **parameters, void **extra) {
  return sim_launch ? sim_launch(launch, function, parameters, context - 1) : SUCCESS;
}

/* Triton asks this only of pointers that are not plain integers. Ours have the top bits set. */
int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t pointer) {
  *out = pointer;
  return pointer >> 52 ? SUCCESS : INVALID_VALUE;
}

#define ANSWER(name, result) int name() { return result; }
ANSWER(cuInit, SUCCESS)
ANSWER(cuModuleUnload, SUCCESS)
ANSWER(cuFuncSetAttribute, SUCCESS)
ANSWER(cuFuncSetCacheConfig, SUCCESS)
ANSWER(cuCtxGetLimit, NOT_SUPPORTED)
ANSWER(cuCtxSetLimit, NOT_SUPPORTED)
ANSWER(cuDeviceGetCount, NOT_SUPPORTED) /* so that nothing else in the process takes this for a GPU */
ANSWER(cuOccupancyMaxActiveClusters, NOT_SUPPORTED)
ANSWER(cuPointerGetAttributes, NOT_SUPPORTED)
ANSWER(cuStreamIsCapturing, NOT_SUPPORTED)
ANSWER(cuTensorMapEncodeIm2col, NOT_SUPPORTED)
ANSWER(cuTensorMapEncodeTiled, NOT_SUPPORTED)
