// What the Matmul object does, without its template arguments. See runtime/library/matmul.cpp.
#pragma once

#include "npu_model/core.h"
#include "npu_model/library/matmul_config.h"

namespace npu_model::library {

// The author's own copy of one base block from GM to L1.
using CopyIn = void (*)(const AscendC::LocalTensor<int8_t>& block, const void* matrix, int row,
                        int column, int rows, int columns, uint64_t info, uint64_t data);

struct MatrixType {
    TPosition position;
    CubeFormat format;
    ElementType type;  // kOther is int4
    bool may_transpose;
    LayoutMode layout;
    bool is_shared;
    CopyIn copy_in = nullptr;
};

enum class Tiles { kAll, kUpper, kLower };

struct MatmulSetup {
    MatrixType a, b, c;
    MatmulApiStaticTiling fixed;
    Tiles tiles;
    const char* unmodelled;  // a template argument that is refused, or null
};

// A or B, as it lies in memory.
struct Factor {
    Operand start;
    bool k_is_rows = false, in_fractals = false, is_int4 = false;
    int64_t pitch = 0;  // elements from one row to the next; in NZ, the rows of a strip
    CopyIn copy_in = nullptr;
    uint64_t version = 0;  // changes whenever what L1 holds of it may be out of date
};

struct Tile {
    int64_t row, column, rows, columns, first_k, depth;
};

// Where a result goes.
struct Target {
    Operand start;
    int64_t strip;  // the columns of one in NZ, and 0 in ND
    int64_t pitch;  // as a Factor's
    int atomic = 0;
};

struct Batches {
    int64_t a, b, stride_a, stride_b;
    bool is_sequential;
    int atomic = 0;
    bool accumulates = false;
};

// All that the cube needs to know of a multiplication.
struct Product {
    TCubeTiling tiling;
    Factor a, b;
    Operand bias, scales, ub_workspace;
    bool has_scale = false, loads_panels = false, hf32 = false, hf32_ties_even = false;
    bool relu = false, pads_rows = false;
    uint64_t scale = 0, info = 0, data = 0;
};

class MatmulEngine {
public:
    explicit MatmulEngine(const MatmulSetup& setup) : setup_(setup) {}
    ~MatmulEngine();

    void Init(const TCubeTiling* tiling, AscendC::TPipe* pipe = nullptr);
    void SetOrgShape(int m, int n, int k) { SetOrgShape(m, n, k, k); }
    void SetOrgShape(int m, int n, int ka, int kb, int kc = 0);
    void SetSingleShape(int m, int n, int k) { SetTail(m, n, k); }
    void SetTail(int m = -1, int n = -1, int k = -1);
    void DisableBias() { product_.bias = {}; }
    void ClearBias() { DisableBias(); }
    void SetQuantScalar(uint64_t scale);
    void SetHF32(bool enable = false, int32_t transMode = 0);
    void SetBatchNum(int32_t a, int32_t b) { batch_a_ = a, batch_b_ = b; }
    void SetUserDefInfo(uint64_t info) { product_.info = info; }
    void SetSelfDefineData(uint64_t data) { product_.data = data; }
    void SetSubBlockIdx(uint8_t index) { sub_block_ = index; }
    uint8_t GetSubBlockIdx() const { return sub_block_; }
    void SetLocalWorkspace(const AscendC::LocalTensor<uint8_t>& ub) { product_.ub_workspace = ub; }
    void WaitIterateAll();
    void WaitIterateBatch() { WaitIterateAll(); }
    void WaitGetTensorC();
    void End();

    // Makes a vector core's calls go to its cube core as messages.
    void connect();

protected:
    void set_factor(bool is_a, const Operand& matrix, bool transposed);
    void set_bias(const Operand& bias);
    void set_scales(const Operand& scales);
    bool iterate(bool waits, bool accumulates, const Operand& own_sums = {});
    void get_tile(const Operand& dst, bool waits, int atomic, bool is_sequential);
    Operand next_in_workspace();
    void iterate_all(const Operand& dst, bool waits, int atomic, bool is_sequential, bool is_idle);
    void iterate_batch(const Operand& dst, bool waits, const Batches& batches, int64_t loops);
    Batches either_form(Batches given) const;
    Operand next_batch(const Operand& dst, int64_t count);

    Operand workspace_;

private:
    struct Staging {
        uint8_t* start = nullptr;
        int64_t size_bytes = 0;
    };

    bool is_active() const;
    void restart();
    Product product() const;
    int64_t tile_count() const;
    Tile tile_at(int64_t index) const;
    bool is_skipped(const Tile& tile) const;
    void require_plain_order() const;
    Target dense(const Operand& start, int64_t rows, int64_t columns) const;
    Target whole(const Operand& dst, int atomic) const;
    void multiply_all(const Product& product, const Target& target, bool is_sequential);
    Operand staged(Staging& staging, ElementType type, int64_t size_bytes, const char* name);
    Operand sent_to_gm(Staging& staging, const Operand& matrix, const char* name);
    void fetch(const Target& dst, const Operand& packed, int64_t rows, int64_t columns, bool waits);
    template <class Body>
    void on_cube(bool replies, const Body& body);
    template <class Body>
    void deliver(const Target& dst, bool waits, int64_t rows, int64_t columns, const Body& body);

    MatmulSetup setup_;
    Product product_;
    bool has_tiling_ = false, is_client_ = false, has_run_ = false, has_new_tile_ = false;
    int64_t c_pitch_ = 0, batch_a_ = 0, batch_b_ = 0;
    int64_t next_ = 0, taken_ = 0,
            first_reply_ = -1;           // tiles started, and fetched from a workspace
    int64_t a_bytes_ = 0, b_bytes_ = 0;  // of a matrix that came from UB
    Tile tile_ = {};
    uint8_t sub_block_ = 0;
    Staging a_staging_, b_staging_, bias_staging_, c_staging_;
};

// Whether the running core is a cube core that only serves its vector cores from here on.
bool registers_as_server(bool cube_only);
void register_object(MatmulEngine& object, bool cube_only);

}  // namespace npu_model::library
