//! The attributes that convolutions and pools share.

use super::builder::Builder;
use crate::error::{Result, bail, ensure};
use crate::graph::Value;
use crate::ops::layers::{Padding, Window};
use crate::ops::shape::{MeasureBy, Slice};
use crate::tensor::{Shape, Tensor};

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
        let window = self.window_with(padding)?;
        let (rounds_up, dilations) =
            (matches!(window.padding, Padding::RoundingUp(_)), &window.dilations);
        // Caffe2 would size the output for a kernel that is not dilated.
        ensure!(
            !rounds_up || dilations.iter().all(|&dilation| dilation == 1),
            Unsupported,
            "the dilations are {dilations:?}, but must be 1 if legacy_pad is 3"
        );
        Ok(window)
    }

    /// Accepts the attributes of a window, where they have no effect.
    pub(super) fn ignore_window(&self) {
        self.ignore(&["legacy_pad"]);
        for (name, suffixes) in
            [("kernel", AXES), ("stride", AXES), ("dilation", AXES), ("pad", SIDES)]
        {
            self.ignore_setting(name, suffixes);
        }
    }

    /// The first input, channels last, without what negative padding takes from its start.
    ///
    /// Where the last window ends before the image does, Caffe2's `SAME` centres the windows. The
    /// kernel is that of `weights`, or else the stated one.
    pub(super) fn cropped_image(
        &mut self,
        window: &Window,
        weights: Option<Value>,
    ) -> Result<Value> {
        let x = self.input(0)?;
        // A smaller stride leaves at most one element over, and that one stays at the end.
        let may_crop = window.strides.iter().any(|&stride| stride > 2);
        if !(may_crop && matches!(window.padding, Padding::Same { .. })) {
            return Ok(x);
        }
        let (window, stated, axes) = (window.clone(), self.kernel()?, window.strides.len());
        let starts = MeasureBy::new(move |inputs| {
            let kernel = match inputs.get(1).map(|weights| weights.shape) {
                Some([_, kernel @ .., _]) => kernel,
                _ => window.fit(&stated, inputs[0].shape, 1),
            };
            let placed = window.place(inputs[0].shape, kernel)?;
            let starts = placed[2 - kernel.len()..].iter();
            let starts =
                starts.map(|axis| axis.input.saturating_sub(axis.span(axis.output.max(1))) / 2);
            // With a 1-D image, any second axis is that of the channels, which stay whole.
            let starts = starts.chain([0]).take(axes);
            Ok(Tensor::vector(starts.map(|start| start as i64).collect()))
        });
        let starts = self.add(starts, &Vec::from_iter([x].into_iter().chain(weights)))?;
        let [ends, axes, steps] = [vec![i64::MAX; axes], (1..=axes as i64).collect(), Vec::new()]
            .map(|list| self.constant(Tensor::vector(list)));
        self.add(Slice, &[x, starts, ends, axes, steps])
    }

    /// The window of an operator that checks `legacy_pad`, but never applies it.
    pub(super) fn window_without_legacy_padding(&self) -> Result<Window> {
        self.legacy_pad()?;
        self.window_with(Padding::Explicit(self.setting("pad", SIDES)?))
    }

    /// The window of a transposed convolution, and what `adj` adds at the far end of each axis. It
    /// has no dilation, and both of the legacy paddings that it takes mean none.
    pub(super) fn transposed_window(&self) -> Result<(Window, Shape)> {
        let mode = self.legacy_pad()?;
        ensure!(
            mode != 3,
            Value,
            "legacy_pad is 3, but must be from 0 to 2 for a transposed convolution"
        );
        let (strides, added) = (self.setting("stride", AXES)?, self.setting("adj", AXES)?);
        let limits = strides.iter().chain(std::iter::repeat(&1));
        ensure!(
            added.iter().zip(limits).all(|(added, stride)| added <= stride),
            Value,
            "adj is {added:?}, but must not exceed the stride"
        );
        let padding = Padding::Explicit(self.setting("pad", SIDES)?);
        Ok((Window { strides, padding, ..Window::default() }, added))
    }

    fn window_with(&self, padding: Padding) -> Result<Window> {
        Ok(Window {
            strides: self.setting("stride", AXES)?,
            dilations: self.setting("dilation", AXES)?,
            padding,
            rounds_up: false,
            // In Caffe2 these are only other names, so they take 2-D images too.
            serves_1d: self.kind().ends_with("1D"),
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
        self.ignore_setting(name, suffixes);
        if let Some(list) = self.sizes(&format!("{name}s"))?.filter(|list| !list.is_empty()) {
            return Ok(list);
        }
        if let Some(number) = self.size(name)? {
            return Ok(Shape::from_elem(number, suffixes.len()));
        }
        let set = suffixes.iter().map(|suffix| self.size(&format!("{name}_{suffix}")));
        Ok(set.collect::<Result<Option<Shape>>>()?.unwrap_or_default())
    }

    fn ignore_setting(&self, name: &str, suffixes: &[&str]) {
        self.ignore(&[name, &format!("{name}s")]);
        suffixes.iter().for_each(|suffix| self.ignore(&[&format!("{name}_{suffix}")]));
    }
}
