//! Where each element of a view finds its code and its parameters.
//!
//! Elements are counted in order, and that count is written in a mixed radix. Each digit has a stride
//! into each array. A reshape leaves the digits alone, and a transpose reorders them.

use crate::tensor::strides;

/// An index into the codes, one into the zero points or the codebooks, and one into the scales.
pub(super) type Position = [usize; 3];

pub(super) const CODE: usize = 0;
pub(super) const VALUES: usize = 1;
pub(super) const SCALE: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Digit {
    pub size: usize,
    pub stride: Position,
}

impl Digit {
    pub(super) fn has_parameters(&self) -> bool {
        self.stride[VALUES] != 0 || self.stride[SCALE] != 0
    }
}

/// The position of element `index`.
pub(super) fn position(digits: &[Digit], mut index: usize) -> Position {
    digits.iter().rev().fold([0; 3], |position, digit| {
        let count = index % digit.size;
        index /= digit.size;
        advanced(position, digit.stride, count)
    })
}

pub(super) fn advanced(start: Position, stride: Position, count: usize) -> Position {
    std::array::from_fn(|array| start[array] + stride[array] * count)
}

/// The digits of each axis of `shape`. `None` if an axis ends within a digit that it does not divide.
pub(super) fn by_axis(digits: &[Digit], shape: &[usize]) -> Option<Vec<Vec<Digit>>> {
    // From the last, and joined wherever one continues another.
    let mut left: Vec<Digit> = Vec::new();
    for &digit in digits.iter().rev().filter(|digit| digit.size > 1) {
        match left.last_mut() {
            Some(inner) if digit.stride == advanced([0; 3], inner.stride, inner.size) => {
                inner.size *= digit.size
            }
            _ => left.push(digit),
        }
    }
    let take = |&size: &usize| {
        let (mut taken, mut needed) = (Vec::new(), size);
        while needed > 1 {
            let mut digit = left.pop()?;
            if !needed.is_multiple_of(digit.size) {
                let inner = digit.size.is_multiple_of(needed).then(|| digit.size / needed)?;
                left.push(Digit { size: inner, ..digit });
                digit = Digit { size: needed, stride: advanced([0; 3], digit.stride, inner) };
            }
            needed /= digit.size;
            taken.push(digit);
        }
        Some(taken)
    };
    shape.iter().map(take).collect()
}

/// The digits of a tensor of `shape`, with strides into `array` for a `parameter` that broadcasts to it.
pub(super) fn with_parameter(
    digits: &[Digit],
    shape: &[usize],
    array: usize,
    parameter: &[usize],
) -> Option<Vec<Digit>> {
    let mut axes = by_axis(digits, shape)?;
    axes.iter_mut().flatten().for_each(|digit| digit.stride[array] = 0);
    let own = parameter.iter().zip(strides(parameter)).rev();
    for (digits, (&size, mut stride)) in axes.iter_mut().rev().zip(own) {
        for digit in digits.iter_mut().rev().filter(|_| size > 1) {
            digit.stride[array] = stride;
            stride *= digit.size;
        }
    }
    Some(axes.concat())
}
