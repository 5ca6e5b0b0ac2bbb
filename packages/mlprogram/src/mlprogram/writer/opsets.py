"""Which ops each opset has, and the name that `metadata.json` counts each under."""

# The iOS releases that defined an op anew. An op's first is as coremltools 9.0 has it. The later
# ones are seen in Apple's metadata for the common ops, and for the rest follow each op's family.
_RELEASES = {
    (15,): """argsort band_part batch_to_space classify cond const conv_quantized fill flatten2d
        identity list_gather list_length list_read list_scatter list_write make_list non_zero
        one_hot pad random_bernoulli random_categorical random_normal random_uniform range_1d
        resize_bilinear resize_nearest_neighbor select shape space_to_batch split stack tile
        upsample_nearest_neighbor while_loop affine crop depth_to_space space_to_depth
        pixel_shuffle""",
    (15, 16): """avg_pool cumsum einsum l2_pool max_pool reduce_l1_norm reduce_l2_norm
        reduce_log_sum reduce_log_sum_exp reduce_max reduce_mean reduce_min reduce_prod reduce_sum
        reduce_sum_square upsample_bilinear""",
    (15, 16, 18): "gelu relu relu6 sigmoid silu softmax softplus softsign",
    (15, 17, 18): """concat expand_dims logical_and logical_not logical_or logical_xor reverse
        reverse_sequence slice_by_index slice_by_size sliding_windows squeeze transpose""",
    (15, 16, 17, 18): """abs acos add asin atan atanh batch_norm cast ceil clamped_relu clip conv
        conv_transpose cos cosh crop_resize elu equal erf exp exp2 floor floor_div gather
        gather_along_axis gather_nd greater greater_equal gru instance_norm inverse l2_norm
        layer_norm leaky_relu less less_equal linear linear_activation local_response_norm log lstm
        matmul maximum minimum mod mul non_maximum_suppression not_equal pow prelu real_div
        reduce_argmax reduce_argmin resample reshape rnn round rsqrt scaled_tanh scatter
        scatter_along_axis scatter_nd sigmoid_hard sign sin sinh softplus_parametric sqrt square sub
        tan tanh threshold thresholded_relu topk""",
    (16,): "constexpr_affine_dequantize fill_like pixel_unshuffle",
    (16, 17, 18): "reshape_like",
    (16, 18): "constexpr_cast constexpr_lut_to_dense constexpr_sparse_to_dense",
    (17, 18): "dequantize quantize resize",
    (18,): """constexpr_blockwise_shift_scale constexpr_lut_to_sparse
        constexpr_sparse_blockwise_shift_scale read_state scaled_dot_product_attention slice_update
        write_state""",
}
RELEASES = {op: releases for releases, ops in _RELEASES.items() for op in ops.split()}


def release_of(op: str, opset: int) -> int | None:
    """The iOS release whose form of an op the opset has, if it has the op. CoreML5 is iOS 15."""
    return max((each for each in RELEASES.get(op, ()) if each <= opset + 10), default=None)


def counted_as(op: str, opset: int) -> str:
    """Such as `Ios18.readState` or `SliceByIndex`."""
    first, *others = op.split("_")
    rest, release = "".join(map(str.capitalize, others)), release_of(op, opset)
    return f"{first.capitalize()}{rest}" if release in (15, None) else f"Ios{release}.{first}{rest}"
