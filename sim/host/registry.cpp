#include "registry.h"

#include <dlfcn.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <mutex>
#include <set>
#include <sstream>

#include "errors.h"

namespace ascsim::host {
namespace {

struct Registry {
    std::recursive_mutex mutex;  // loading a package runs its registrations
    std::map<std::string, OpRecord> ops;
    std::vector<OpSchema> prototypes;
    TilingLayouts tilingLayouts;
    std::map<std::string, void*> kernelEntries;  // by path
    std::set<std::string> socNames;              // keeps every name that SelectedSoc has returned alive
    const char* soc = nullptr;
};

// Never destroyed: torch_npu's launch thread can outlive static destructors.
Registry& TheRegistry() {
    static auto* registry = new Registry;
    return *registry;
}

void* OpenLibrary(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
        throw Failure(kKernelNotFound, dlerror());
    }
    return library;
}

std::vector<std::string> Split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    std::istringstream stream(text);
    for (std::string part; std::getline(stream, part, separator);) {
        if (!part.empty()) {
            parts.push_back(part);
        }
    }
    return parts;
}

// Turns each DataTypeList into plain columns: every value of it, for every combination so far.
void ExpandDtypeLists(OpSchema& schema) {
    std::vector<OperandSchema*> operands;
    for (auto* group : {&schema.inputs, &schema.outputs}) {
        for (OperandSchema& operand : *group) {
            operands.push_back(&operand);
        }
    }
    for (OperandSchema* crossed : operands) {
        if (!crossed->crossDtypes) {
            continue;
        }
        const size_t values = crossed->dtypes.size();
        size_t combinations = 1;
        for (OperandSchema* operand : operands) {
            if (operand->crossDtypes) {
                continue;
            }
            combinations = operand->dtypes.size();
            for (auto* column : {&operand->dtypes, &operand->binaryDtypes}) {
                std::vector<ge::DataType> repeated;
                for (const ge::DataType dtype : *column) {
                    repeated.insert(repeated.end(), values, dtype);
                }
                *column = repeated;
            }
            operand->formatCount *= values;
            operand->unknownShapeFormatCount *= values;
        }
        for (auto* column : {&crossed->dtypes, &crossed->binaryDtypes}) {
            const std::vector<ge::DataType> list = *column;
            for (size_t combination = 1; combination < combinations; ++combination) {
                column->insert(column->end(), list.begin(), list.end());
            }
        }
        crossed->formatCount = crossed->unknownShapeFormatCount = 0;
        crossed->crossDtypes = false;
    }
}

template <class Function>
void KeepFirst(Function& kept, Function offered) {
    kept = kept != nullptr ? kept : offered;
}

}  // namespace

void RegisterOpDef(const OpSchema& schema) {
    const std::lock_guard lock(TheRegistry().mutex);
    OpSchema& kept = TheRegistry().ops[schema.type].schema;
    if (kept.type.empty()) {
        kept = schema;
        ExpandDtypeLists(kept);
    }
}

void RegisterPrototype(const OpSchema& schema) {
    const std::lock_guard lock(TheRegistry().mutex);
    TheRegistry().prototypes.push_back(schema);
}

bool RegisterTilingMember(const char* structName, const std::string& declaration) {
    const std::lock_guard lock(TheRegistry().mutex);
    TheRegistry().tilingLayouts.members.push_back({structName, declaration});
    return true;
}

bool RegisterTilingStruct(const char* opType, const char* structName) {
    const std::lock_guard lock(TheRegistry().mutex);
    TheRegistry().tilingLayouts.defaults.push_back({opType, structName});
    return true;
}

void RegisterFunctions(const char* opType, const OpFunctions& functions) {
    const std::lock_guard lock(TheRegistry().mutex);
    OpFunctions& kept = TheRegistry().ops[opType].functions;
    KeepFirst(kept.inferShape, functions.inferShape);
    KeepFirst(kept.inferShapeRange, functions.inferShapeRange);
    KeepFirst(kept.inferDataType, functions.inferDataType);
    KeepFirst(kept.tiling, functions.tiling);
}

void LoadPackage(const std::string& vendorDirectory) {
    const std::lock_guard lock(TheRegistry().mutex);
    const std::string tbe = vendorDirectory + "/op_impl/ai_core/tbe";
    std::ifstream index(tbe + "/kernel/ascsim/binaries.txt");
    if (!index) {
        throw Failure(kKernelNotFound,
                      vendorDirectory + " is not an op package built by the stand-in toolkit");
    }
    utsname host{};
    uname(&host);
    const std::string libraries = std::string("/lib/linux/") + host.machine;
    OpenLibrary(tbe + "/op_tiling" + libraries + "/libcust_opmaster_rt2.0.so");
    const std::string graphLibrary = vendorDirectory + "/op_proto" + libraries + "/libcust_opsproto_rt2.0.so";
    if (access(graphLibrary.c_str(), F_OK) == 0) {
        OpenLibrary(graphLibrary);
    }
    const std::string kernels = tbe + "/kernel/ascsim/";
    for (std::string opType, units, dtypes, file; index >> opType >> units >> dtypes >> file;) {
        OpRecord& op = TheRegistry().ops[opType];
        if (op.binaries.empty()) {
            op.builtComputeUnits = Split(units, ',');
        }
        op.binaries.emplace(dtypes, kernels + file);
    }
}

void LoadPackagesFromEnvironment() {
    static std::once_flag once;
    std::call_once(once, [] {
        const char* variable = std::getenv("ASCEND_CUSTOM_OPP_PATH");
        for (const std::string& directory : Split(variable != nullptr ? variable : "", ':')) {
            // A package of real device code is none of the stand-in's business.
            if (access((directory + "/op_impl/ai_core/tbe/kernel/ascsim").c_str(), F_OK) == 0) {
                LoadPackage(directory);
            }
        }
    });
}

const OpRecord& FindOp(const std::string& opType) {
    LoadPackagesFromEnvironment();
    const std::lock_guard lock(TheRegistry().mutex);
    const auto found = TheRegistry().ops.find(opType);
    if (found == TheRegistry().ops.end() || found->second.schema.type.empty()) {
        throw Failure(kNullParameter, "no loaded op package defines " + opType);  // as CANN does
    }
    return found->second;
}

KernelEntry LoadKernel(const std::string& path) {
    const std::lock_guard lock(TheRegistry().mutex);
    void*& entry = TheRegistry().kernelEntries[path];
    if (entry == nullptr) {
        entry = dlsym(OpenLibrary(path), "ascsim_kernel_entry");
    }
    // To an executor a null entry means that there is nothing to launch.
    if (entry == nullptr) {
        throw Failure(kKernelNotFound, path + " is not a kernel built by the stand-in toolkit");
    }
    return reinterpret_cast<KernelEntry>(entry);
}

std::vector<OpSchema> OpDefs() {
    const std::lock_guard lock(TheRegistry().mutex);
    std::vector<OpSchema> schemas;
    for (const auto& [type, op] : TheRegistry().ops) {
        if (!op.schema.type.empty()) {
            schemas.push_back(op.schema);
        }
    }
    return schemas;
}

std::vector<OpSchema> Prototypes() {
    const std::lock_guard lock(TheRegistry().mutex);
    return TheRegistry().prototypes;
}

TilingLayouts RegisteredTilingLayouts() {
    const std::lock_guard lock(TheRegistry().mutex);
    return TheRegistry().tilingLayouts;
}

void SelectSoc(const std::string& socName) {
    const std::lock_guard lock(TheRegistry().mutex);
    TheRegistry().soc = TheRegistry().socNames.insert(socName).first->c_str();
}

const char* SelectedSoc() {
    const std::lock_guard lock(TheRegistry().mutex);
    if (TheRegistry().soc == nullptr) {
        const char* variable = std::getenv("ASCSIM_SOC");
        SelectSoc(variable != nullptr ? variable : "Ascend910B1");
    }
    return TheRegistry().soc;
}

const ChipInfo& SelectedChip() {
    try {
        return FindChip(SelectedSoc());
    } catch (const std::invalid_argument& error) {
        throw Failure(kKernelNotFound, error.what());
    }
}

}  // namespace ascsim::host
