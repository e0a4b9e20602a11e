//! The attributes that convolutions and pools share.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::layers::{Padding, Window};
use crate::tensor::Shape;

const AXES: &[&str] = &["h", "w"];
const SIDES: &[&str] = &["t", "l", "b", "r"];

impl Builder<'_> {
    /// Imports an image operator in either `order`, with a `build` that has the channels last.
    pub(super) fn in_either_order(
        &mut self,
        build: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        if self.has_channels_last()? { build(self) } else { self.with_channels_last(build) }
    }

    /// Empty if it is not given.
    pub(super) fn kernel(&self) -> Result<Shape> {
        self.setting("kernel", AXES)
    }

    pub(super) fn window(&self) -> Result<Window> {
        let pads = self.setting("pad", SIDES)?;
        let padding = match self.legacy_pad()? {
            1 => Padding::default(),
            2 => Padding::Same { odd_goes_first: false },
            3 => Padding::RoundingUp(pads),
            _ => Padding::Explicit(pads),
        };
        self.window_with(padding)
    }

    /// The window of an operator that checks `legacy_pad`, but never applies it.
    pub(super) fn window_without_legacy_padding(&self) -> Result<Window> {
        self.legacy_pad()?;
        self.window_with(Padding::Explicit(self.setting("pad", SIDES)?))
    }

    fn window_with(&self, padding: Padding) -> Result<Window> {
        Ok(Window {
            strides: self.setting("stride", AXES)?,
            dilations: self.setting("dilation", AXES)?,
            padding,
            rounds_up: false,
        })
    }

    fn legacy_pad(&self) -> Result<i64> {
        let mode = self.int("legacy_pad")?.unwrap_or(0);
        let has_pads = !self.setting("pad", SIDES)?.is_empty();
        ensure!((0..=3).contains(&mode), Value, "legacy_pad is {mode}, but must be from 0 to 3");
        if matches!(mode, 1 | 2) && has_pads {
            bail!(Value, "legacy_pad is {mode}, which sets the pads, but pads are given too");
        }
        Ok(mode)
    }

    /// A setting that may be a list (`strides`), one number (`stride`) or a full set (`stride_h`
    /// and `stride_w`), in that order of precedence. Empty if it is none of them.
    fn setting(&self, name: &str, suffixes: &[&str]) -> Result<Shape> {
        if let Some(list) = self.sizes(&format!("{name}s"))?.filter(|list| !list.is_empty()) {
            return Ok(list);
        }
        if let Some(number) = self.size(name)? {
            return Ok(Shape::from_elem(number, suffixes.len()));
        }
        let set = suffixes.iter().map(|suffix| self.size(&format!("{name}_{suffix}")));
        Ok(set.collect::<Result<Option<Shape>>>()?.unwrap_or_default())
    }
}
