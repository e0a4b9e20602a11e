//! A layer's constant weights, which all of a model's plans share.

use std::sync::{Arc, Mutex, OnceLock};

use demitasse_kernels::{Coding, FilterShape, Filters, Isa, Outputs, map1};

use crate::context::lock;
use crate::ops::levels::{find_step, lattice, whole_multiple};

#[derive(Debug)]
pub(crate) struct Weights {
    pub shape: FilterShape,
    isa: Isa,
    pad: f32,
    pub codes: Option<Codes>,
    /// No weight has a larger magnitude.
    pub bound: f32,
    /// The width of the codes, once it has been asked for.
    bits: OnceLock<u32>,
    /// Packed for float input. Weights that have codes are packed only when that is first needed.
    for_floats: OnceLock<Filters>,
    /// Packed for the input's latest coding, and for each kind of output that a plan has had.
    for_levels: Mutex<Vec<(Coding, Outputs, Arc<Filters>)>>,
}

/// Quantized weights: each is a whole number times its filter's step.
pub(crate) struct Codes {
    pub values: Vec<i8>,
    pub steps: Vec<f32>,
}

impl Weights {
    /// Takes `[filters, height, width, channels]` floats for an image that is padded with `pad`.
    /// Whether they are quantized is read from the values, however the file produced them.
    pub(crate) fn new(isa: Isa, shape: FilterShape, pad: f32, values: &[f32]) -> Self {
        let len = shape.filter_len();
        let codes = Codes::find(isa, values, len);
        let for_floats = match codes {
            Some(_) => OnceLock::new(),
            None => {
                let row =
                    |filter, out: &mut [f32]| out.copy_from_slice(&values[filter * len..][..len]);
                Filters::from_floats(isa, shape, pad, &row).into()
            }
        };
        Self {
            shape,
            isa,
            pad,
            bound: codes.as_ref().map_or_else(|| largest_magnitude(values), Codes::bound),
            codes,
            bits: OnceLock::new(),
            for_floats,
            for_levels: Mutex::default(),
        }
    }

    pub(crate) fn from_codes(isa: Isa, shape: FilterShape, codes: Codes) -> Self {
        Self {
            shape,
            isa,
            pad: 0.0,
            bound: codes.bound(),
            codes: Some(codes),
            bits: OnceLock::new(),
            for_floats: OnceLock::new(),
            for_levels: Mutex::default(),
        }
    }

    pub(super) fn bits(&self) -> Option<u32> {
        self.codes.as_ref().map(|codes| *self.bits.get_or_init(|| codes.bits()))
    }

    pub(super) fn for_floats(&self) -> &Filters {
        self.for_floats.get_or_init(|| {
            let (codes, len) = (
                self.codes.as_ref().expect("other weights are packed at once"),
                self.shape.filter_len(),
            );
            Filters::from_floats(self.isa, self.shape, self.pad, &|filter, out| {
                for (out, &code) in out.iter_mut().zip(&codes.values[filter * len..]) {
                    *out = f32::from(code) * codes.steps[filter];
                }
            })
        })
    }

    /// The microkernel of [`Self::for_floats`], without packing for it.
    pub(super) fn float_microkernel(&self) -> String {
        Filters::float_kernel_name(self.isa, self.shape)
    }

    /// `None` if the weights have no codes, or no kernel can sum them exactly.
    pub(super) fn for_levels(&self, coding: Coding, outputs: Outputs) -> Option<Arc<Filters>> {
        let mut packed = lock(&self.for_levels);
        packed.retain(|&(known, ..)| known == coding);
        if let Some((.., filters)) = packed.iter().find(|&&(_, known, _)| known == outputs) {
            return Some(Arc::clone(filters));
        }
        let codes = &self.codes.as_ref()?.values;
        let filters = Arc::new(Filters::from_codes(self.isa, self.shape, codes, coding, outputs)?);
        packed.push((coding, outputs, Arc::clone(&filters)));
        Some(filters)
    }
}

/// The bits of magnitudes are ordered as they are, with NaN on top.
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)))
}

impl Codes {
    fn bound(&self) -> f32 {
        largest_magnitude(&self.steps) * -f32::from(i8::MIN)
    }

    fn find(isa: Isa, values: &[f32], filter_len: usize) -> Option<Self> {
        if values.is_empty() {
            return None;
        }
        let mut codes = Self { values: vec![0; values.len()], steps: Vec::new() };
        let mut dead = Vec::new();
        for (filter, (values, out)) in
            values.chunks(filter_len).zip(codes.values.chunks_mut(filter_len)).enumerate()
        {
            let step = find_step(isa, values, 128)?;
            if values.iter().fold(false, |any, &value| any | (value > 127.5 * step)) {
                return None;
            }
            map1(isa, values, out, move |value| whole_multiple(value, step) as i8);
            if out.iter().all(|&code| code == 0) {
                dead.push(filter);
            }
            codes.steps.push(step);
        }
        // A pruned filter's zeros would make bipolar weights look ternary.
        let in_use = codes.values.iter().copied().find(|&code| code != 0).unwrap_or(0);
        for filter in dead {
            codes.values[filter * filter_len..][..filter_len].fill(in_use);
            codes.steps[filter] = 0.0;
        }
        Some(codes)
    }

    /// The width of the smallest evenly spaced grid that holds the codes.
    fn bits(&self) -> u32 {
        let mut is_used = [false; 256];
        self.values.iter().for_each(|&code| is_used[usize::from(code as u8)] = true);
        let used =
            (i8::MIN..=i8::MAX).filter(|&code| is_used[usize::from(code as u8)]).map(i32::from);
        lattice(used).map_or(0, |(_, _, count)| count.max(2).next_power_of_two().ilog2())
    }
}

impl std::fmt::Debug for Codes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} codes", self.values.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::context::Context;

    fn find(values: &[f32], filter_len: usize) -> Option<Codes> {
        Codes::find(Context::current().unwrap().isa, values, filter_len)
    }

    #[test]
    fn each_filter_has_its_own_step() {
        let codes = find(&[0.1, -0.1, 0.1, -0.7, 0.7, 0.7], 3).unwrap();
        assert_eq!(
            (codes.bits(), codes.values, codes.steps),
            (1, vec![1, -1, 1, -1, 1, 1], vec![0.1, 0.7])
        );
    }

    #[test]
    fn a_pruned_filter_keeps_weights_bipolar() {
        let codes = find(&[0.0, 0.0, -0.5, 0.5], 2).unwrap();
        assert_eq!((codes.bits(), codes.steps), (1, vec![0.0, 0.5]));
    }

    #[test]
    fn codes_must_fit_a_signed_byte() {
        assert_eq!(find(&[-128.0, 127.0], 2).unwrap().values, [-128, 127]);
        assert!(find(&[128.0, 1.0], 2).is_none());
        assert!(find(&[0.123_456, 0.777_123, -0.314_159], 3).is_none());
    }
}
