/* A mock of libcuda for the real pycuda and cuda-bindings. Device memory is host memory, queued work
 * happens only at a synchronise, and every call needs a context in its own thread. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_JOBS = 64 };
typedef struct { void *to; const void *from; size_t size; CUhostFn call; } Job;
typedef struct { Job jobs[MOST_JOBS]; int count; } Jobs;
typedef struct { Jobs waiting, *captured; } Stream;

static __thread int depth;
static int retained;
int mock_live, mock_calls, mock_broken;

#define NEED_CONTEXT do { mock_calls++; if (!depth) return CUDA_ERROR_INVALID_CONTEXT; } while (0)

static void *take(size_t size) {
    mock_live++;
    return memset(aligned_alloc(256, (size + 255) / 256 * 256), 0, size);
}
static CUresult give_back(void *memory) { NEED_CONTEXT; mock_live--; free(memory); return 0; }
static void append(CUstream handle, Job job) {
    Stream *stream = (Stream *)handle;
    Jobs *jobs = stream->captured ? stream->captured : &stream->waiting;
    if (jobs->count == MOST_JOBS) abort();
    jobs->jobs[jobs->count++] = job;
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "mock driver: %d objects left, %d contexts retained\n", mock_live, retained);
}

int mock_depth(void) { return depth; }

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context" : "an illegal memory access";
    return 0;
}
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, "Mock Orin", size); return 0; }
CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) { *major = 8; *minor = 7; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = which == CU_DEVICE_ATTRIBUTE_INTEGRATED;
    return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { retained++; *context = (CUcontext)1; return 0; }
CUresult cuCtxDetach(CUcontext context) { retained--; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { mock_calls++; depth++; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { NEED_CONTEXT; depth--; *context = (CUcontext)1; return 0; }

CUresult cuMemAlloc(CUdeviceptr *memory, size_t size) { NEED_CONTEXT; *memory = (CUdeviceptr)take(size); return 0; }
CUresult cuMemFree(CUdeviceptr memory) { return give_back((void *)memory); }
CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) { NEED_CONTEXT; *memory = take(size); return 0; }
CUresult cuMemFreeHost(void *memory) { return give_back(memory); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr *device, void *host, unsigned flags) {
    NEED_CONTEXT;
    *device = (CUdeviceptr)host;
    return 0;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { NEED_CONTEXT; *stream = take(sizeof(Stream)); return 0; }
CUresult cuStreamDestroy(CUstream stream) { return give_back(stream); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    NEED_CONTEXT;
    append(stream, (Job){(void *)to, from, size});
    return 0;
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return cuMemcpyHtoDAsync((CUdeviceptr)to, (void *)from, size, stream);
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn call, void *argument) {
    NEED_CONTEXT;
    append(stream, (Job){argument, .call = call});
    return 0;
}
CUresult cuStreamSynchronize(CUstream handle) {
    NEED_CONTEXT;
    Jobs *jobs = &((Stream *)handle)->waiting;
    for (Job *job = jobs->jobs; job < jobs->jobs + jobs->count && !mock_broken; job++)
        job->call ? job->call(job->to) : (void)memcpy(job->to, job->from, job->size);
    jobs->count = 0;
    return mock_broken ? CUDA_ERROR_ILLEGAL_ADDRESS : 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    NEED_CONTEXT;
    ((Stream *)stream)->captured = take(sizeof(Jobs));
    return 0;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    NEED_CONTEXT;
    *graph = (CUgraph)((Stream *)stream)->captured;
    ((Stream *)stream)->captured = NULL;
    return 0;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    NEED_CONTEXT;
    *executable = memcpy(take(sizeof(Jobs)), graph, sizeof(Jobs));
    return 0;
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    NEED_CONTEXT;
    for (int index = 0; index < ((Jobs *)executable)->count; index++) append(stream, ((Jobs *)executable)->jobs[index]);
    return 0;
}
CUresult cuGraphDestroy(CUgraph graph) { return give_back(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return give_back(executable); }

/* cuda-bindings finds every function through this one. */
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char second[128];
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    snprintf(second, sizeof second, "%s_v2", name);
    *function = dlsym(self, second) ?: dlsym(self, name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}
