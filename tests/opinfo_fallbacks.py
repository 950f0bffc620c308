"""All that OpInfo's samples may leave in torch. A fallback gives eager's values, so only this list can catch it.

Names are of ATen operators, whatever the overload.
"""

import onnxruntime
from packaging.version import Version

from ort_strategy.runtime.native import kernel_library


def _names(table):
    return {cause: set(text.split()) for cause, text in table.items()}


WITHOUT_A_SYMBOLIC = _names(
    {
        "ONNX Runtime has no complex numbers": """
            _conj _conj_physical _fft_c2c _fft_c2r _fft_r2c angle complex polar view_as_complex view_as_real""",
        "ONNX has no factorisations or solvers": """
            _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky cholesky_inverse
            cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_householder_product linalg_ldl_factor_ex
            linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_pinv linalg_qr
            linalg_matrix_sqrth linalg_polar linalg_solve_triangular lu_unpack ormqr triangular_solve""",
        "ONNX has no such special function": """
            digamma erfc erfinv i0 igamma igammac lgamma polygamma special_airy_ai special_bessel_j0 special_bessel_j1
            special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t special_chebyshev_polynomial_u
            special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_erfcx special_hermite_polynomial_h
            special_hermite_polynomial_he special_i0e special_i1 special_i1e special_laguerre_polynomial_l
            special_legendre_polynomial_p special_modified_bessel_i0 special_modified_bessel_i1
            special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0
            special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
            special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
            special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_zeta""",
        "it works on the bits of a number, or on its divisors": """
            __rshift__ bitwise_left_shift bitwise_right_shift copysign frexp gcd hash_tensor lcm ldexp nextafter
            signbit""",
        "it ranks, searches or counts, and ONNX has no operator for that": """
            _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors bucketize histogram kthvalue
            median mode nanmedian searchsorted""",
        "ONNX's only cumulative operator in opset 20 is the sum": "cummax cummin cumprod logcumsumexp",
        "it is outside the core ATen set, and has no symbolic yet": """
            _batch_norm_with_update_functional _linear_cross_entropy_batch_chunked
            _linear_cross_entropy_batch_chunked_no_reduction _segment_reduce_backward _trilinear _upsample_bilinear2d_aa
            _upsample_bilinear2d_aa_backward batch_norm_backward dist fmax fmin fractional_max_pool2d
            fractional_max_pool2d_backward fractional_max_pool3d fractional_max_pool3d_backward hypot index_reduce
            narrow_copy nonzero_static permute_copy rrelu_with_noise_backward segment_reduce tril_indices
            triu_indices _upsample_inter_area2d unbind_copy view_copy""",
    }
)
"""For each cause, the operators that fall back in every dtype."""

IN_SOME_DTYPES = {
    "ONNX Runtime has no kernel": {
        "float64": "acosh asin asinh atan atanh cosh erf gelu gelu_backward sinh tan",
    },
    "ONNX Runtime refuses it": {"uint8": "addbmm addmm addmv baddbmm bmm mm neg", "bool": "index_add"},
    "ONNX Runtime computes integer powers": {"int64": "pow", "uint8": "pow"},
    "ONNX Runtime rounds a product": {"int64": "prod", "uint8": "prod", "bool": "prod"},
}
"""For how each reason starts, the operators that have a symbolic and yet fall back, by variant."""

LIMITS = [
    (reason, kind, name)
    for reason, kinds in IN_SOME_DTYPES.items()
    for kind, names in kinds.items()
    for name in names.split()
]

ON_PURPOSE = _names(
    {
        "it addresses torch's storage": "as_strided as_strided_copy as_strided_scatter",
        "it draws from torch's generator, checks a condition": """
            _assert_async _linalg_check_errors bernoulli cauchy exponential geometric log_normal multinomial normal
            normal_functional rand rand_like randint randint_like randn randn_like rrelu_with_noise_functional
            uniform""",
        "it gives a size or a number that depends on the data": """
            _local_scalar_dense _unique _unique2 bincount index masked_select nonzero repeat_interleave select slice
            unique_consecutive unique_dim""",
        "the number of elements it touches depends on a mask": "index_put",
        "the size of its result depends on the data": "nonzero repeat_interleave",
        "torch does in one kernel": """
            _cdist_backward _cdist_forward _embedding_bag _embedding_bag_backward
            _embedding_bag_per_sample_weights_backward _pdist_backward _pdist_forward grid_sampler_2d
            grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward col2im im2col""",
        "torch's kernel is more than twice as quick": """
            cumsum flip floor_divide fmod prod remainder reflection_pad1d reflection_pad2d reflection_pad3d
            reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d
            replication_pad2d replication_pad3d replication_pad1d_backward replication_pad2d_backward
            replication_pad3d_backward div""",
        "torch settles ties": "histc sort topk",
        "in half precision, a whole step": "div fmod remainder",
    }
)
"""For how each reason starts, the operators that the package keeps in torch. It does not warn of these."""

_ON_IMAGES = {
    *("convolution", "avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"),
}
_NOT_IN_FLOAT32 = ("float64", "int64", "uint8", "bool")

IS_OLDER_ORT = Version(onnxruntime.__version__) < Version("1.32")
"""The list was made with 1.32. Older releases lack more kernels for the dtypes that models seldom compute in."""


def name_of(fallback):
    """`sort` for `aten.sort.stable`."""
    return fallback.op.split(".")[1] if "." in fallback.op else fallback.op


def is_listed(fallback, kind):
    """Whether it may happen in the variant named `kind`."""
    name, reason = name_of(fallback), fallback.reason
    if reason.startswith("no native kernel suits"):
        has_kernels = kind != "stock" and kernel_library() is not None and kernel_library().isa != "portable"
        return name.removesuffix("_backward") in _ON_IMAGES and (kind in _NOT_IN_FLOAT32 or not has_kernels)
    if fallback.deliberate:
        return any(reason.startswith(start) and name in names for start, names in ON_PURPOSE.items())
    if reason == "it has no symbolic":
        return any(name in names for names in WITHOUT_A_SYMBOLIC.values())
    if reason.startswith("ONNX Runtime has no torch.complex"):
        return True
    if IS_OLDER_ORT and kind in _NOT_IN_FLOAT32 and reason.startswith(tuple(IN_SOME_DTYPES)):
        return True
    return any(reason.startswith(start) and (kind, name) == (where, op) for start, where, op in LIMITS)
