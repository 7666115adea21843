// What the Ascend C headers ask of the simulated chip. Kernels never use this directly.
// Only plain data crosses it, so a kernel may be built with any standard library settings.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
namespace ascsim {

// A kernel built with -DASCSIM_STRICT gets a fault where others get a warning.
#ifdef ASCSIM_STRICT
constexpr bool kIsStrict = true;
#else
constexpr bool kIsStrict = false;
#endif

struct Site {
    explicit constexpr Site(const char* callerFile = __builtin_FILE(), int callerLine = __builtin_LINE(),
                            bool callerIsStrict = kIsStrict)
        : file(callerFile), line(callerLine), isStrict(callerIsStrict) {}
    const char* file;
    int line;
    bool isStrict;
};

enum class Pipe : uint8_t { kScalar, kVector, kCopyIn, kCopyOut, kAll };

struct Event {
    Pipe source;
    Pipe target;
};

enum class Type : uint8_t { kOther, kInt8, kInt16, kInt32, kHalf, kBfloat16, kFloat };

struct Element {
    Type type;
    uint8_t bytes;
};

enum class Rounding : uint8_t { kNone, kNearestEven, kFloor, kCeil, kNearestAway, kTruncate, kOdd };

// A place in the Unified Buffer, and the bounds of the buffer that it was cut from.
struct LocalRef {
    static constexpr int16_t kUnset = -2;
    static constexpr int16_t kNoBuffer = -1;  // placed by address, outside TPipe

    int64_t address = 0;
    int64_t begin = 0;
    int64_t end = 0;
    int16_t buffer = kUnset;
    uint16_t generation = 0;  // of the TPipe; Reset starts a new one
};

// A place in global memory. The origin decides which kernel argument it must stay within.
struct GlobalRef {
    uintptr_t origin = 0;
    uintptr_t address = 0;
    bool bypassL2 = false;
};

// ---- The launch
int64_t BlockIndex();
int64_t BlockCount();
bool MatchTilingKey(uint64_t key);
void DeclareKernelType(bool mayCrossSync, Site site);
void DeclareKernelTypeForKey(uint64_t key, bool mayCrossSync, Site site);
void LoadTiling(void* data, uint64_t bytes, uintptr_t tiling, Site site);
uintptr_t UserWorkspace(Site site);
void Trap(Site site);

// ---- Debugging. None of it takes time or orders anything, so it hides no fault.
struct Printed {
    int64_t integer;  // or an address
    double real;
    const char* text;
};

void Print(const char* format, const Printed* values, uint64_t count);
void FailAssertion(const char* condition, const char* format, const Printed* values, uint64_t count,
                   Site site);
void DumpLocal(const LocalRef& at, Element element, uint32_t label, int64_t count, Site site);
void DumpGlobal(const GlobalRef& at, Element element, uint32_t label, int64_t count, Site site);

// ---- TPipe, TQue and TBuf
struct QueueRef {
    int16_t index = -1;
    uint16_t generation = 0;
};

void OpenPipe(void* pipe, Site site);
void ClosePipe(void* pipe);
void ResetPipe(Site site);
void* CurrentPipe(Site site);
QueueRef InitQueue(Event filled, int64_t depth, int64_t buffers, int64_t bytes, Site site);
LocalRef InitScratch(int64_t bytes, Site site);
LocalRef SliceScratch(const LocalRef& whole, int64_t offset, int64_t bytes, Site site);
LocalRef UnclaimedBuffer(const char* call, Site site);
LocalRef AllocTensor(QueueRef queue, Site site);
void EnQue(QueueRef queue, const LocalRef& tensor, Site site);
LocalRef DeQue(QueueRef queue, Site site);
void FreeTensor(QueueRef queue, const LocalRef& tensor, Site site);
int8_t FetchEventId(Event event, bool reserve, Site site);
void ReleaseEventId(Event event, int64_t id, Site site);

// ---- Synchronisation
void SetFlag(Event event, int64_t id, Site site);
void WaitFlag(Event event, int64_t id, Site site);
void PipeBarrier(Pipe pipe, Site site);
void SyncAll(Site site);
void SoftSyncAll(int32_t counter, Site site);
void CrossCoreSet(Pipe pipe, int64_t flag, Site site);
void CrossCoreWait(int64_t flag, Site site);

// ---- Copies and scalar access
enum class CopyForm : uint8_t { kCount, kBlocks, kPadded16, kPadded32 };

// Fields as the kernel gave them, in the units and widths of their form.
struct CopyShape {
    CopyForm form;
    Element element;
    int64_t bursts;
    int64_t length;
    int64_t sourceGap;
    int64_t targetGap;
};

struct Padding {
    bool useValue = false;
    int64_t left = 0;
    int64_t right = 0;
    uint64_t value = 0;
};

void CopyIn(const LocalRef& dst, const GlobalRef& src, const CopyShape& shape, const Padding& padding,
            Site site);
void CopyOut(const GlobalRef& dst, const LocalRef& src, const CopyShape& shape, Site site);
void CopyLocal(const LocalRef& dst, const LocalRef& src, const CopyShape& shape, Site site);
void SetAtomicAdd(Element element, Site site);  // Type::kOther turns it off
uint64_t ReadLocal(const LocalRef& at, uint32_t bytes, Site site);
void WriteLocal(const LocalRef& at, uint32_t bytes, uint64_t bits, Site site);
uint64_t ReadGlobal(const GlobalRef& at, uint32_t bytes, Site site);
void WriteGlobal(const GlobalRef& at, uint32_t bytes, uint64_t bits, Site site);
void FlushScalarCache(const GlobalRef& at, bool wholeCache, Site site);

// ---- The vector unit
// The engine tells kinds by this order: two sources first, and reductions last, as sum, maximum, minimum.
// clang-format off
enum class Op : uint8_t {
    kAdd, kSub, kMul, kDiv, kMax, kMin, kAnd, kOr, kMulAddDst, kFusedMulAdd,
    kAdds, kMuls, kMaxs, kMins, kShiftLeft, kShiftRight, kAxpy,
    kAbs, kRelu, kSqrt, kRsqrt, kReciprocal, kExp, kLn, kCast, kCopy, kDuplicate, kBrcb,
    kBlockReduceSum, kBlockReduceMax, kBlockReduceMin, kWholeReduceSum, kWholeReduceMax, kWholeReduceMin,
};
// clang-format on

enum class MaskForm : uint8_t {
    kCount,     // the first `low` elements; leaves normal mode and a full mask
    kLeading,   // the first `low` lanes of each repeat
    kBits,      // `low` and `high` go to the mask register
    kRegister,  // whatever the register holds
};

struct Lanes {
    MaskForm form;
    uint64_t low;
    uint64_t high;
    int64_t repeats;
};

struct Operand {
    LocalRef at;
    Element element = {Type::kOther, 0};
    int64_t blockStride = 1;
    int64_t repeatStride = 8;  // ignored by the count form, whose operands are packed
};

enum class ReduceLayout : uint8_t { kValueIndex, kIndexValue, kValue, kIndex };

struct VectorCall {
    Op op;
    Lanes lanes;
    Operand dst;
    Operand src0 = {};
    Operand src1 = {};
    uint64_t scalar = 0;
    Rounding rounding = Rounding::kNone;
    ReduceLayout layout = ReduceLayout::kValue;
};

struct TransposeCall {
    static constexpr int kBlocks = 16;

    const LocalRef* dst;  // lists of kBlocks
    const LocalRef* src;
    int64_t elementBytes;
    int64_t repeats;
    int64_t dstStride;
    int64_t srcStride;
};

void Transpose(const TransposeCall& call, Site site);
void Elementwise(const VectorCall& call, Site site);
void Broadcast(const VectorCall& call, Site site);
void GatherByOffset(const VectorCall& call, Site site);  // src1 holds byte offsets from src0 + scalar
// Keeps the lanes of src0 that the built-in pattern `scalar` names, or else src1's bits. Returns how many.
uint64_t GatherByPattern(const VectorCall& call, bool isCounter, Site site);
void Reduce(const VectorCall& call, Site site);
void ReduceSumOfCount(const VectorCall& call, Site site);
void ReduceSumOfRepeats(const VectorCall& call, Site site);  // src1 is the work buffer
uint64_t ReadAccumulator(Site site);
void SetCounterMode(bool on, Site site);
void SetMask(const Lanes& lanes, Element element, Site site);

}  // namespace ascsim
#pragma GCC visibility pop
