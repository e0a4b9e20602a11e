//! Products with a matrix of bytes that is packed as it comes.

use crate::testing::Random;
use crate::{
    Activation, Activations, ActivationsMut, Affine, Axis, ByteMatrix, Convolution, Epilogue,
    FilterShape, Filters, Isa,
};

#[test]
fn every_level_multiplies_bytes_as_a_plain_loop_does() {
    let mut random = Random(5);
    for (rows, filters, channels) in [(1, 1, 1), (1, 70, 9), (7, 16, 8), (13, 37, 22), (5, 130, 67)]
    {
        let epilogue = Epilogue::new(&vec![Affine::IDENTITY; filters], Activation::KeepInteger);
        let shape = FilterShape::dense(filters, channels);
        let mut packed =
            Vec::from_iter(Isa::supported().iter().map(|&isa| Filters::for_bytes(isa, shape)));
        for (case, strides) in
            [[1, filters], [channels, 1], [2, 2 * filters]].repeat(3).into_iter().enumerate()
        {
            let mut bytes = |len| Vec::from_iter((0..len).map(|_| random.below(256) as u8));
            let (input, weights, zeros) =
                (bytes(rows * channels), bytes(2 * filters * channels), bytes(filters + 1));
            let is_signed = case % 2 == 0;
            let number = |byte: u8| if is_signed { i32::from(byte as i8) } else { byte.into() };
            let zero_points = match case / 3 {
                0 => vec![number(zeros[0])],
                1 => Vec::from_iter(zeros[..filters].iter().copied().map(number)),
                _ => vec![0],
            };
            let sum = |at: usize| {
                let (row, filter) = (at / filters, at % filters);
                let product = |channel: usize| {
                    let weight = number(weights[filter * strides[0] + channel * strides[1]]);
                    (i32::from(input[row * channels + channel]) - i32::from(zeros[filters]))
                        * (weight - zero_points[filter % zero_points.len()])
                };
                (0..channels).map(product).sum::<i32>()
            };
            let expected = Vec::from_iter((0..rows * filters).map(sum));
            for packed in &mut packed {
                let matrix =
                    ByteMatrix { bytes: &weights, strides, is_signed, zero_points: &zero_points };
                packed.refill_bytes(matrix, zeros[filters]);
                let mut sums = vec![0; rows * filters];
                let conv = Convolution {
                    axes: [rows, 1].map(Axis::pointwise),
                    input: Activations::Levels(&input),
                    filters: packed,
                    epilogue: &epilogue,
                    residual: None,
                };
                conv.shares(1, 0, ActivationsMut::Integers(&mut sums))
                    .for_each(|share| _ = conv.run(share));
                assert_eq!(sums, expected, "{packed:?}, case {case}");
            }
        }
    }
}
