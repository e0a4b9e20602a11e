//! Element-by-element loops, which the compiler vectorizes for each instruction set.

use crate::Isa;

/// Sets `out[i] = f(a[i])`.
#[inline]
pub fn map1<A: Copy, T>(isa: Isa, a: &[A], out: &mut [T], f: impl Fn(A) -> T) {
    assert_eq!(a.len(), out.len());
    isa.vectorize(
        #[inline(always)]
        move || {
            for (out, &a) in out.iter_mut().zip(a) {
                *out = f(a);
            }
        },
    );
}

/// Sets `out[i] = f(a[i], b[i])`.
#[inline]
pub fn map2<A: Copy, B: Copy, T>(isa: Isa, a: &[A], b: &[B], out: &mut [T], f: impl Fn(A, B) -> T) {
    assert!(a.len() == out.len() && b.len() == out.len());
    isa.vectorize(
        #[inline(always)]
        move || {
            for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                *out = f(a, b);
            }
        },
    );
}

/// Sets `out[i] = f(a[i], b[i], c[i])`.
#[inline]
pub fn map3<A: Copy, B: Copy, C: Copy, T>(
    isa: Isa,
    a: &[A],
    b: &[B],
    c: &[C],
    out: &mut [T],
    f: impl Fn(A, B, C) -> T,
) {
    assert!(a.len() == out.len() && b.len() == out.len() && c.len() == out.len());
    isa.vectorize(
        #[inline(always)]
        move || {
            for (((out, &a), &b), &c) in out.iter_mut().zip(a).zip(b).zip(c) {
                *out = f(a, b, c);
            }
        },
    );
}

/// Sets `out[i] = f(a[i], b[i], c[i], d[i])`.
#[inline]
pub fn map4<A: Copy, T>(isa: Isa, inputs: [&[A]; 4], out: &mut [T], f: impl Fn(A, A, A, A) -> T) {
    assert!(inputs.iter().all(|input| input.len() == out.len()));
    let [a, b, c, d] = inputs;
    isa.vectorize(
        #[inline(always)]
        move || {
            for ((((out, &a), &b), &c), &d) in out.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                *out = f(a, b, c, d);
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_level_maps_every_length() {
        for isa in Isa::supported() {
            for len in 0..=130 {
                let a: Vec<i32> = (0..len).collect();
                let (mut twice, mut thrice, mut sum) = (a.clone(), a.clone(), a.clone());
                map1(isa, &a, &mut twice, |a| 2 * a);
                map2(isa, &a, &twice, &mut thrice, |a, b| a + b);
                map3(isa, &a, &twice, &thrice, &mut sum, |a, b, c| a + b + c);
                assert!(sum.iter().copied().eq((0..len).map(|i| 6 * i)), "{isa:?}, {len}");
            }
        }
    }
}
