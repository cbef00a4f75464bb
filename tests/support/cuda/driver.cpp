// CUDA's driver for one emulated GPU, checked against NVIDIA's header. A "cubin" is a shared library for this CPU.
// A stream runs its work as late as CUDA allows, which is when the host waits for it.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

void run_grid(void* function, const unsigned* grid, int threads, int shared, bool overlaps, const uint64_t* values);

struct Node { std::function<void(bool)> run; size_t after; bool overlaps; };  // handles count from 1
struct CUgraph_st { std::vector<Node> nodes; std::vector<CUevent> events; };
struct CUgraphExec_st { std::shared_ptr<CUgraph_st> graph; };
struct CUstream_st { std::deque<std::function<void()>> work; size_t queued, done, graphs; };
struct CUfunc_st { void* code; int arguments, shared; };
struct CUevent_st { std::chrono::steady_clock::time_point time; bool timed; CUstream stream; size_t position; };

// Tests set and read these.
extern "C" {
int emulated_major = 9, emulated_minor = 0, emulated_graphs;
int emulated_integrated, emulated_multiprocessors = 132;
int emulated_null;  // skips the kernels, to time the host alone
size_t emulated_memory = 4ul << 30, emulated_hidden, emulated_used, emulated_downloads;
size_t emulated_page_cache;  // which counts as used, but gives way to allocations
size_t emulated_launches, emulated_copies, emulated_timers, emulated_translated;
size_t emulated_idle;  // counts the graphs that were launched when no other was queued, so that the GPU had to wait
}

namespace {
constexpr size_t PAGE = 4096, GRAPH_BYTES = 1 << 16, STAGED_BYTES = 1 << 16;
std::recursive_mutex lock;
std::map<CUdeviceptr, size_t> allocations, pinned;
std::set<CUstream> streams;
thread_local int contexts;

#define ENTER                                           \
    std::lock_guard<std::recursive_mutex> guard(lock); \
    if (!contexts) return CUDA_ERROR_INVALID_CONTEXT

bool inside(CUdeviceptr start, size_t size, std::map<CUdeviceptr, size_t>& blocks = allocations) {
    auto after = blocks.upper_bound(start);
    return after != blocks.begin() && (--after, start + size <= after->first + after->second);
}

CUresult queue(CUstream stream, std::function<void()> work) {
    return stream->work.push_back(work), stream->queued++, CUDA_SUCCESS;
}

CUresult run_until(CUstream stream, size_t position) {
    for (; stream->done < position; stream->done++) stream->work.front()(), stream->work.pop_front();
    return CUDA_SUCCESS;
}

void run_all() { for (CUstream stream : streams) run_until(stream, stream->queued); }

CUresult copy(CUstream stream, CUdeviceptr checked, void* target, const void* source, size_t size) {
    if (!inside(checked, size)) return CUDA_ERROR_INVALID_VALUE;
    return emulated_copies++, queue(stream, [=] { memcpy(target, source, size); });
}

// Of a multiprocessor. A block may have all but the 1 KB that the driver keeps for it.
int shared_bytes() {
    bool large = emulated_major > 8 && emulated_major < 12, middling = emulated_major == 8 && emulated_minor % 7 == 0;
    return (large ? 228 : middling ? 164 : 100) << 10;
}

bool take(size_t size) { return emulated_used + emulated_hidden + size <= emulated_memory && (emulated_used += size); }

CUresult add(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count, std::function<void(bool)> run) {
    graph->nodes.push_back({run, count ? (size_t)*before : 0, false});
    return *node = (CUgraphNode)graph->nodes.size(), CUDA_SUCCESS;
}

size_t mapped(size_t size) { return (size + 2 * PAGE - 1) / PAGE * PAGE; }
}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return strncpy(name, "Emulated GPU", size), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    std::map<CUdevice_attribute, int> values = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, emulated_major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, emulated_minor},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, emulated_integrated},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, emulated_multiprocessors},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_bytes() - 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, shared_bytes()},
    };
    return values.count(attribute) ? (*value = values[attribute], CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
    return *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "invalid argument", CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)(long)(contexts > 0), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return contexts++, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return contexts--, CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    ENTER;
    return *total = emulated_memory, *free = emulated_memory - emulated_used - emulated_page_cache, CUDA_SUCCESS;
}
// An allocation ends at a page that cannot be touched, and starts out as NaNs.
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
    ENTER;
    if (!take(size)) return CUDA_ERROR_OUT_OF_MEMORY;
    char* start = (char*)mmap(0, mapped(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char* end = start + mapped(size) - PAGE;
    mprotect(end, PAGE, PROT_NONE);
    *address = (CUdeviceptr)(end - (size + 15) / 16 * 16);
    memset((void*)*address, 0xFF, size);
    return allocations[*address] = size, CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
    ENTER;
    run_all();
    size_t size = allocations.at(address);
    munmap((void*)(address / PAGE * PAGE), mapped(size));
    return allocations.erase(address), emulated_used -= size, CUDA_SUCCESS;
}
CUresult cuMemAllocHost(void** address, size_t size) {
    ENTER;
    return *address = malloc(size), pinned[(CUdeviceptr)*address] = size, CUDA_SUCCESS;
}
CUresult cuMemFreeHost(void* address) {
    ENTER;
    return run_all(), pinned.erase((CUdeviceptr)address), free(address), CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    ENTER;
    if (!inside(address, size)) return CUDA_ERROR_INVALID_VALUE;
    return queue(stream, [=] { memset((void*)address, value, size); });
}
// Pinned memory is read when the copy runs. A little pageable memory is staged, and more makes the host wait.
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
    ENTER;
    if (!inside(target, size)) return CUDA_ERROR_INVALID_VALUE;
    if (inside((CUdeviceptr)source, size, pinned)) return copy(stream, target, (void*)target, source, size);
    if (size > STAGED_BYTES) return copy(stream, target, (void*)target, source, size), run_until(stream, stream->queued);
    std::string staged((const char*)source, size);
    return emulated_copies++, queue(stream, [=] { memcpy((void*)target, staged.data(), size); });
}
// Pinned memory holds nonsense until the copy has run. A copy to pageable memory makes the host wait.
CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
    ENTER;
    if (CUresult error = copy(stream, source, target, (void*)source, size)) return error;
    emulated_downloads += size;
    if (inside((CUdeviceptr)target, size, pinned)) return memset(target, 0xA5, size), CUDA_SUCCESS;
    return run_until(stream, stream->queued);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    ENTER;
    return copy(stream, target, (void*)target, (void*)source, size);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    ENTER;
    return streams.insert(*stream = new CUstream_st{}), CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream stream) {
    ENTER;
    return run_until(stream, stream->queued), streams.erase(stream), delete stream, CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) { ENTER; return run_until(stream, stream->queued); }

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return *graph = new CUgraph_st, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* given) {
    ENTER;
    CUDA_KERNEL_NODE_PARAMS p = *given;
    bool fits = p.gridDimX && p.gridDimY - 1 < 65535 && p.gridDimZ - 1 < 65535 && p.blockDimX <= 1024;
    if (!fits || p.extra || p.kern || p.ctx || (int)p.sharedMemBytes > p.func->shared) return CUDA_ERROR_INVALID_VALUE;
    std::vector<uint64_t> values(64);
    for (int index = 0; index < p.func->arguments; index++) values.at(index) = *(uint64_t*)p.kernelParams[index];
    return add(node, graph, before, count, [=](bool overlaps) {
        if (emulated_null) return;
        run_grid(p.func->code, &p.gridDimX, p.blockDimX, p.sharedMemBytes, overlaps, values.data());
    });
}
CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before, size_t count,
                                   CUevent event) {
    graph->events.push_back(event);
    return add(node, graph, before, count, [=](bool) { event->time = std::chrono::steady_clock::now(); });
}
CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edge, size_t count) {
    bool overlaps = edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC &&
                    edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC && !edge->to_port;
    if (count != 1 || !overlaps || emulated_major < 9) return CUDA_ERROR_INVALID_VALUE;
    Node& node = graph->nodes.at((size_t)*to - 1);
    return node.after = (size_t)*from, node.overlaps = true, CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) {
    ENTER;
    for (size_t index = 0; index < graph->nodes.size(); index++)
        if (graph->nodes[index].after != index) return CUDA_ERROR_INVALID_VALUE;  // only chains are emulated
    if (!take(GRAPH_BYTES)) return CUDA_ERROR_OUT_OF_MEMORY;
    return emulated_graphs++, *runnable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)}, CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec runnable) {
    ENTER;
    return emulated_used -= GRAPH_BYTES, delete runnable, CUDA_SUCCESS;
}
CUresult cuGraphUpload(CUgraphExec, CUstream) { ENTER; return CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
    ENTER;
    emulated_launches++, emulated_idle += !stream->graphs++;
    for (CUevent event : runnable->graph->events) event->stream = stream, event->position = stream->queued + 1;
    return queue(stream, [graph = runnable->graph, stream] {
        for (Node& node : graph->nodes) node.run(node.overlaps);
        stream->graphs--;
    });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER;
    auto header = (const Elf64_Ehdr*)image;
    if (memcmp(image, ELFMAG, SELFMAG) || header->e_machine != EM_X86_64) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    // The compiler notes the compute capability in the flags, and whether the image stands for PTX.
    int own = 10 * emulated_major + emulated_minor, built = header->e_flags & 0xFFFF, is_ptx = header->e_flags >> 16;
    bool within_major = built / 10 == emulated_major && !emulated_integrated;
    if (built > own || !(is_ptx || built == own || within_major)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    emulated_translated += is_ptx;
    static std::map<std::string, void*> loaded;
    std::string content((const char*)image, header->e_shoff + header->e_shnum * header->e_shentsize);
    if (!loaded[content]) {
        int file = memfd_create("kernels", MFD_CLOEXEC);  // stays open, since the loader knows libraries by path
        if (write(file, content.data(), content.size()) < 0) return CUDA_ERROR_UNKNOWN;
        loaded[content] = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    }
    return (*module = (CUmodule)loaded[content]) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    auto count = (int*)dlsym(module, (std::string(name) + "_arguments").c_str());
    return count ? (*function = new CUfunc_st{dlsym(module, name), *count, 48 << 10}, CUDA_SUCCESS) : CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    int most = shared_bytes() - 1024;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > most) return CUDA_ERROR_INVALID_VALUE;
    return function->shared = value, CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    ENTER;
    return *event = new CUevent_st{{}, !(flags & CU_EVENT_DISABLE_TIMING)}, CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) {
    ENTER;
    if (!streams.count(event->stream)) return delete event, CUDA_SUCCESS;
    return queue(event->stream, [=] { delete event; });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER;
    emulated_timers += event->timed, event->stream = stream, event->position = stream->queued + 1;
    return queue(stream, [=] { event->time = std::chrono::steady_clock::now(); });
}
CUresult cuEventSynchronize(CUevent event) {
    ENTER;
    return event->stream ? run_until(event->stream, event->position) : CUDA_SUCCESS;
}
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    ENTER;
    for (CUevent event : {start, end}) {
        if (!event->timed || !event->stream) return CUDA_ERROR_INVALID_HANDLE;
        if (event->stream->done < event->position) return CUDA_ERROR_NOT_READY;
    }
    return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), CUDA_SUCCESS;
}
