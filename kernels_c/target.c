/* The table of one build's entry points. */
#include "kernels.h"

const ts_kernels TARGET(kernels) = {
    .name = ISA_NAME,
    .panel = PANEL,
    .attention = TARGET(attention),
    .overflows_cache = TARGET(overflows_cache),
    .write_cache = TARGET(write_cache),
    .read_cache = TARGET(read_cache),
    .packed_bytes = TARGET(packed_bytes),
    .pack_weights = TARGET(pack_weights),
    .unpack_weights = TARGET(unpack_weights),
    .activation_row_bytes = TARGET(activation_row_bytes),
    .pack_activations = TARGET(pack_activations),
    .packed_matmul = TARGET(packed_matmul),
    .float_matmul = TARGET(float_matmul),
    .rows = TARGET(rows),
};
