//! The rarer ways to combine updates. They are plain loops on one thread, since a kernel for each
//! of them, each type and each instruction set would be large. Rows must not be empty.

use super::addressing::Rows;
use crate::ops::elementwise::Number;
use crate::tensor::{TensorView, TensorViewMut, match_dtype};

pub(super) fn multiply(table: &mut TensorViewMut, rows: &Rows, updates: TensorView) {
    match_dtype!(table.dtype(), T in numbers => fold(table.values(), rows, updates.values(), T::times));
}

pub(super) fn max(table: &mut TensorViewMut, rows: &Rows, updates: TensorView) {
    match_dtype!(table.dtype(), T in numbers => fold(table.values(), rows, updates.values(), T::larger));
}

pub(super) fn min(table: &mut TensorViewMut, rows: &Rows, updates: TensorView) {
    match_dtype!(table.dtype(), T in numbers => fold(table.values(), rows, updates.values(), T::smaller));
}

pub(super) fn mean(table: &mut TensorViewMut, rows: &Rows, updates: TensorView) {
    let (numbers, width) = (rows.numbers(), rows.width);
    let mut order: Vec<usize> = (0..numbers.len()).collect();
    order.sort_by_key(|&update| numbers[update]);
    for group in order.chunk_by(|&a, &b| numbers[a] == numbers[b]) {
        let (start, count) = (numbers[group[0]] as usize * width, group.len() + 1);
        let places = |column: usize| group.iter().map(move |update| update * width + column);
        match_dtype!(table.dtype(), T in floats => {
            let widen: fn(T) -> f64 = f64::from;
            for (column, value) in table.values::<T>()[start..][..width].iter_mut().enumerate() {
                let terms = places(column).map(|at| updates.values()[at]).chain([*value]).map(widen);
                let mean = terms.clone().sum::<f64>() / count as f64;
                // The sum may have overflowed though the mean does not.
                let divided_first = || terms.map(|term| term / count as f64).sum();
                *value = if mean.is_finite() { mean } else { divided_first() } as T;
            }
        }, _ => match_dtype!(table.dtype(), T in integers => {
            for (column, value) in table.values::<T>()[start..][..width].iter_mut().enumerate() {
                let terms = places(column).map(|at| updates.values::<T>()[at]).chain([*value]);
                *value = terms.map(i128::from).sum::<i128>().div_euclid(count as i128) as T;
            }
        }));
    }
}

fn fold<T: Copy>(table: &mut [T], rows: &Rows, updates: &[T], combine: impl Fn(T, T) -> T) {
    for (&row, update) in rows.numbers().iter().zip(updates.chunks_exact(rows.width)) {
        for (value, &update) in table[row as usize * rows.width..].iter_mut().zip(update) {
            *value = combine(*value, update);
        }
    }
}
