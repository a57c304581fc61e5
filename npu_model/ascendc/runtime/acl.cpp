// The host's calls for memory. A call that would fail on a chip ends the run, as few programs look
// at what these return.
#include "acl/acl.h"

#include "internal.h"

namespace {

// Where the runtime can reach `size` bytes of either side's memory.
uint8_t* reachable(const void* pointer, size_t size, const char* call) {
    int number = npu_model::allocation_of(pointer);
    if (number < 0) return static_cast<uint8_t*>(const_cast<void*>(pointer));
    npu_model::Allocation& own = npu_model::allocations()[number];
    int64_t start = static_cast<const uint8_t*>(pointer) - own.start;
    if (start < 0 || start > own.size || size > size_t(own.size - start)) {
        npu_model::fail("%s of %zu bytes from byte %ld on leaves an allocation of %ld bytes", call,
                        size, start, own.size);
    }
    return own.bytes + start;
}

uint8_t* writable(void* pointer, size_t room, size_t size, const char* call) {
    if (size > room) npu_model::fail("%s of %zu bytes is given room for %zu", call, size, room);
    if (int number = npu_model::allocation_of(pointer); number >= 0 && size) {
        npu_model::allocations()[number].is_written = true;
    }
    return reachable(pointer, size, call);
}

using Graph = std::vector<std::pair<void (*)(void*), void*>>;
Graph* captured = nullptr;

}  // namespace

bool npu_model::is_capturing() { return captured; }
void npu_model::capture(void (*work)(void*), void* context) {
    captured->emplace_back(work, context);
}

aclError aclmdlRICaptureBegin(aclrtStream, aclmdlRICaptureMode) {
    if (captured) npu_model::refuse("capturing two graphs at once");
    captured = new Graph;
    return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream, aclmdlRI* graph) {
    if (!captured) npu_model::fail("aclmdlRICaptureEnd comes with no aclmdlRICaptureBegin");
    *graph = std::exchange(captured, nullptr);
    return ACL_SUCCESS;
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream) {
    for (auto [work, context] : *static_cast<Graph*>(graph)) work(context);
    return ACL_SUCCESS;
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
    delete static_cast<Graph*>(graph);
    return ACL_SUCCESS;
}

// The acl manual leaves the contents undefined, but several of the vendor's samples pass only if
// they are zero. Whatever fills it, the memory counts as unwritten for the findings.
aclError aclrtMalloc(void** memory, size_t size, aclrtMemMallocPolicy) {
    int number = npu_model::new_allocation(size, -1, false, npu_model::settings().malloc_fill);
    *memory = npu_model::allocations()[number].start;
    return ACL_SUCCESS;
}

aclError aclrtFree(void* memory) {
    constexpr aclError kInvalidParameter = 100000;
    int number = npu_model::allocation_of(memory);
    if (number < 0 || npu_model::allocations()[number].start != memory) return kInvalidParameter;
    npu_model::free_allocation(number);
    return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** memory, size_t size) {
    *memory = calloc(size + 1, 1);
    if (!*memory) npu_model::fail("there is no room for %zu bytes of host memory", size);
    return ACL_SUCCESS;
}

aclError aclrtFreeHost(void* memory) {
    if (npu_model::allocation_of(memory) >= 0) return aclrtFree(memory);
    free(memory);
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* dst, size_t room, const void* src, size_t size, aclrtMemcpyKind) {
    if (int number = npu_model::allocation_of(src); number >= 0) {
        npu_model::send(npu_model::Message::kCopiedBack, {number});
    }
    if (size)
        memmove(writable(dst, room, size, "aclrtMemcpy"), reachable(src, size, "aclrtMemcpy"),
                size);
    return ACL_SUCCESS;
}

aclError aclrtMemset(void* memory, size_t room, int32_t value, size_t size) {
    memset(writable(memory, room, size, "aclrtMemset"), value, size);
    return ACL_SUCCESS;
}

aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr attribute, int64_t* value) {
    const npu_model::Chip& chip = npu_model::chip();
    *value = attribute == ACL_DEV_ATTR_VECTOR_CORE_NUM ? chip.vector_cores : chip.cube_cores;
    return ACL_SUCCESS;
}

const char* aclrtGetSocName() {
    static const std::string name = "Ascend" + npu_model::settings().chip_name;
    return name.c_str();
}
