"""Programs written for these tests in the grammar of `model.mil`, with every form that it has."""

NEW_STYLE = """program(1.3)
[buildInfo = dict<string, string>({{"coremlc-version", "1.2"}, {"note", "a \\"b\\" \\\\ é"}})]
{
    func count<ios18>(state<tensor<fp16, [2]>> total, tensor<fp16, [?]> x) [CoreML_InputDefaultValues = dict<string, fp32>({{"x", 1.5}}), FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, tuple<string, dict<string, list<tensor<int32, [2]>, ?>>>>((("DefaultShapes", {{"x", [2]}}), ("RangeDims", {{"x", [[1, 4]]}})))] {
            tensor<fp16, [2]> before = read_state(input = total);
            fp16 sum = reduce_sum(keep_dims = bool(false), x = x);
            tensor<fp16, [2]> after = add(x = before, y = sum)[name = string("adding")];
            write_state(data = after, input = total);
            tensor<fp16, [2]> y = mul(x = after, y = tensor<fp16, [2]>([0x1p-1, -0x1.8p+0]));
        } -> (y);
    func main<ios18>(tensor<fp32, [2, 2]> x) {
            tensor<fp32, [2, 2]> w = constexpr_blockwise_shift_scale(data = tensor<int4, [2, 2]>([[-8, 7], [0, 1]]), scale = tensor<fp32, [1, 1]>([[0x1p-2]]));
            int32 zero = const()[val = int32(0)];
            int32 n, tensor<fp32, [2, 2]> grown = while_loop(loop_vars = (zero, x))
                (int32 i_0, tensor<fp32, [2, 2]> v_0) {
                    bool more = less(x = i_0, y = int32(3));
                } -> (more)
                (int32 i_1, tensor<fp32, [2, 2]> v_1) {
                    int32 next = add(x = i_1, y = int32(1));
                    bool first = equal(x = i_1, y = zero);
                    tensor<fp32, [2, 2]> step = cond(pred = first)
                        {
                            tensor<fp32, [2, 2]> more_w = add(x = v_1, y = w);
                        } -> (more_w)
                        {
                            tensor<fp32, [2, 2]> twice = add(x = v_1, y = v_1);
                        } -> (twice);
                } -> (next, step);
        } -> (grown);
}"""  # noqa: E501

OLD_STYLE = """program(1.0)
{
    func main<ios16>(tensor<fp32, [2]> x) {
            tensor<fp32, [2]> w = constexpr_affine_dequantize()[axis = tensor<int32, []>(0), quantized_data = tensor<int8, [2]>([-128, 4]), scale = tensor<fp32, []>(0x1p-1), zero_point = tensor<int8, []>(2)];
            tensor<fp16, [4]> odd = const()[val = tensor<fp16, [4]>([-inf, nan, 0x1p-24, -0x0p+0])];
            tensor<fp16, [8]> stored = const()[val = tensor<fp16, [8]>(BLOBFILE(path = tensor<string, []>("@model_path/weights/weight.bin"), offset = tensor<uint64, []>(64)))];
            tensor<fp32, [2]> y = add(x = x, y = w);
        } -> (y);
}"""  # noqa: E501
