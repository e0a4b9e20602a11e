//! A matrix of codes, with what it takes to decode them.

use std::convert::Infallible;
use std::fmt;
use std::ops::RangeInclusive;

use half::{bf16, f16};

use super::codes::{Order, PackedCodes};
use super::numbers::{Numbers, Precision, largest_magnitude};
use super::part::{Extremes, Part};
use super::row::{LISTS, Row, list_lengths};
use super::scheme::{Scales, Scheme, Values};

/// Quantized weights, which take the bits that their [`Scheme`] says. A layer has a row for each filter.
#[derive(Clone, PartialEq)]
pub struct QuantMatrix {
    rows: usize,
    columns: usize,
    scheme: Scheme,
    pub(super) codes: PackedCodes,
    /// In the order of [`Row::lists`].
    pub(crate) lists: [List; LISTS],
    /// What every scale is multiplied by.
    pub(crate) unit: f32,
    codes_used: [u16; 2],
    bound: f32,
}

/// A number for each block of each row. Rows lie side by side as their codes do.
#[derive(Clone, PartialEq)]
pub(crate) struct List {
    pub numbers: Numbers,
    /// How many a row has.
    len: usize,
    /// From one row's or strip's to the next's: `len`, or 0 if they are shared.
    pub stride: usize,
}

impl QuantMatrix {
    /// Packs the rows that `unpack` writes, as [`Part::fill`] does.
    pub fn new(
        shape: [usize; 2],
        scheme: Scheme,
        order: Order,
        mut unpack: impl FnMut(usize, &mut Row),
    ) -> Self {
        let Ok(matrix) = Self::from_parts(shape, scheme, order, 1, |parts| {
            parts.into_iter().try_for_each(|part| {
                part.fill(|index, row| {
                    unpack(index, row);
                    Ok::<_, Infallible>(())
                })
            })
        });
        matrix
    }

    /// The same, for rows that may fail to come, and that several threads can pack. `fill` must fill each of
    /// up to `count` parts.
    pub fn from_parts<E>(
        shape @ [rows, columns]: [usize; 2],
        mut scheme: Scheme,
        order: Order,
        count: usize,
        fill: impl FnOnce(Vec<Part>) -> Result<(), E>,
    ) -> Result<Self, E> {
        /// So many rows fill whole bytes of each list, and whole strips.
        const EVEN_ROWS: usize = 32;

        assert!(scheme.is_valid(), "{scheme:?}");
        if scheme.outer().is_none() {
            scheme.block = scheme.block.min(columns.max(1));
        }
        let mut codes = PackedCodes::zeros(shape, scheme.bits, order);
        let mut lists = list_sizes(shape, &scheme, order).map(|(precision, len, total)| List {
            numbers: Numbers::zeros(precision, total),
            len,
            stride: if scheme.is_shared() { 0 } else { len },
        });
        let count = if scheme.is_shared() { 1 } else { count };
        let part_rows = rows.div_ceil(count).next_multiple_of(EVEN_ROWS).max(EVEN_ROWS);
        let mut extremes = vec![Extremes::NONE; rows.div_ceil(part_rows)];
        let (format, mut code_bytes) = (codes.format, codes.pages.bytes_mut());
        let mut list_bytes = lists.each_mut().map(|list| (list.len, list.numbers.parts()));
        fn take<'a>(bytes: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
            bytes.split_off_mut(..len.min(bytes.len())).expect("the length is within them")
        }
        let parts = (0..).step_by(part_rows).zip(&mut extremes).map(|(first, extremes)| Part {
            rows: first..rows.min(first + part_rows),
            scheme: &scheme,
            columns,
            format,
            codes: take(&mut code_bytes, part_rows / order.height() * format.stride),
            lists: list_bytes.each_mut().map(|(len, (precision, bytes))| {
                (*precision, take(bytes, precision.bytes(part_rows * *len)))
            }),
            extremes,
        });
        fill(parts.collect())?;
        let Extremes { least_code, largest_code, numbers } =
            extremes.into_iter().fold(Extremes::NONE, Extremes::merge);
        assert!(u32::from(largest_code) >> scheme.bits == 0, "a code is too wide");
        let (bound, codes_used) =
            (bound(&scheme, largest_code, numbers), [least_code, largest_code]);
        Ok(Self { rows, columns, scheme, codes, lists, unit: 1.0, codes_used, bound })
    }

    /// The memory that [`Self::new`] would take.
    pub fn bytes_for(shape: [usize; 2], scheme: &Scheme, order: Order) -> usize {
        let lists =
            list_sizes(shape, scheme, order).map(|(precision, _, total)| precision.bytes(total));
        let codebook = scheme.codebook().map_or(0, size_of_val);
        lists
            .into_iter()
            .fold(PackedCodes::bytes(shape, scheme.bits, order), usize::saturating_add)
            .saturating_add(codebook)
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        Self::bytes_for(self.shape(), &self.scheme, self.order())
    }

    /// The rows and the columns.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// What the codes stand for. A lone block is as long as a row.
    pub fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    /// How it is laid out.
    pub fn order(&self) -> Order {
        self.codes.format.order
    }

    /// The blocks in a row.
    pub fn blocks(&self) -> usize {
        self.lists[0].len
    }

    /// No weight has a larger magnitude. It is NaN if one may be.
    pub fn bound(&self) -> f32 {
        self.bound
    }

    pub(crate) fn code_bytes(&self) -> &[u8] {
        self.codes.pages.bytes()
    }

    /// From the least code that occurs to the greatest.
    pub(crate) fn codes_used(&self) -> RangeInclusive<u16> {
        self.codes_used[0]..=self.codes_used[1]
    }

    /// Whether a layer's kernels can read it as it is: no quad of a strip lies in two blocks.
    pub fn suits_kernels(&self) -> bool {
        let has_even_blocks = self.scheme.block.is_multiple_of(16) || self.blocks() == 1;
        self.order() == Order::Strips && self.rows * self.columns > 0 && has_even_blocks
    }

    /// Room for one of its rows.
    pub fn new_row(&self) -> Row {
        Row::new(&self.scheme, self.columns)
    }

    /// Unpacks a row into the room from [`Self::new_row`].
    pub fn read_row(&self, index: usize, row: &mut Row) {
        assert!(index < self.rows);
        self.codes.format.read(self.code_bytes(), index, &mut row.codes);
        let height = self.order().height();
        for (list, numbers) in self.lists.iter().zip(row.lists_mut()) {
            let places = (list.start(index, height)..).step_by(height);
            numbers.iter_mut().zip(places).for_each(|(number, at)| *number = list.numbers.get(at));
        }
        row.scales.iter_mut().for_each(|scale| *scale *= self.unit);
    }

    /// The scale of one block of a row, with both of its levels.
    pub fn scale(&self, row: usize, block: usize) -> f32 {
        let ([scales, _, _, outer_scales, _], height) = (&self.lists, self.order().height());
        let get = |list: &List, at: usize| list.numbers.get(list.start(row, height) + at * height);
        let outer =
            self.scheme.outer().map(|len| get(outer_scales, block * self.scheme.block / len));
        get(scales, block) * self.unit * outer.unwrap_or(1.0)
    }

    /// A function that writes the weights of any row.
    pub fn decoder(&self) -> impl FnMut(usize, &mut [f32]) {
        let mut row = self.new_row();
        move |index, out| {
            self.read_row(index, &mut row);
            row.decode(&self.scheme, out);
        }
    }

    /// Nearly the same weights from other `entries` of the codebook, which are its own divided by `unit`.
    pub fn with_codebook(self, entries: Vec<f32>, unit: f32) -> Self {
        assert_eq!(self.scheme.codebook().map(<[f32]>::len), Some(entries.len()));
        let scheme = Scheme { values: Values::Codebook(entries.into()), ..self.scheme };
        Self { scheme, unit: self.unit * unit, ..self }
    }
}

impl fmt::Debug for QuantMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Scheme { bits, block, .. } = self.scheme;
        write!(f, "{} by {} codes of {bits} bits, in blocks of {block}", self.rows, self.columns)
    }
}

impl List {
    /// Where a row's first number is, if so many rows lie side by side.
    fn start(&self, row: usize, height: usize) -> usize {
        row / height * self.stride * height + row % height
    }
}

/// For each list: its precision, its length in a row, and its whole length.
fn list_sizes(
    [rows, columns]: [usize; 2],
    scheme: &Scheme,
    order: Order,
) -> [(Precision, usize, usize); LISTS] {
    let (scales, rows) = match scheme.scales {
        Scales::Shared => (Precision::F32, 1),
        Scales::Each(precision) | Scales::TwoLevel { inner: precision, .. } => (precision, rows),
    };
    let zero_points =
        if let Values::ZeroPoints(precision) = scheme.values { precision } else { scales };
    let precisions = [scales, zero_points, scales, Precision::F16, Precision::F16];
    let (lengths, rows) = (list_lengths(scheme, columns), rows.next_multiple_of(order.height()));
    std::array::from_fn(|list| {
        (precisions[list], lengths[list], lengths[list].saturating_mul(rows))
    })
}

/// [`QuantMatrix::bound`], given the largest magnitude in each list.
fn bound(scheme: &Scheme, largest_code: u16, largest: [f32; LISTS]) -> f32 {
    let [mut scale, zero_point, mut offset, outer_scale, outer_offset] = largest;
    if scheme.outer().is_some() {
        (scale, offset) = (scale * outer_scale, offset * outer_offset);
    }
    let value = match &scheme.values {
        Values::Centered(zero_point) => f32::from(largest_code) + zero_point.abs(),
        Values::ZeroPoints(_) | Values::Offsets => f32::from(largest_code) + zero_point,
        Values::Codebook(entries) => {
            assert!(usize::from(largest_code) < entries.len(), "a code is past the codebook's end");
            largest_magnitude(entries)
        }
        Values::F16 => f16::from_bits(largest_code).to_f32(),
        Values::Bf16 => bf16::from_bits(largest_code).to_f32(),
    };
    value * scale + offset
}
