//! Where, along one axis, a position of a resized image reads the original.

/// How positions of the output map to coordinates in the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Alignment {
    /// The images' leading edges coincide, and a pixel lies half a step inside its own edge.
    HalfPixel,
    /// The same, but the images' centres coincide.
    HalfPixelSymmetric,
    /// As `HalfPixel`, but an output of one pixel reads the first.
    PytorchHalfPixel,
    /// As `HalfPixel` in the output only.
    OutputHalfPixel,
    /// The first pixels coincide, and so do the last.
    Corners,
    /// The first pixels coincide.
    Asymmetric,
    /// The first and last pixels fall on the bounds of a region of the input.
    Crop,
}

/// How a coordinate picks one pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nearest {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// `Floor` when enlarging and `Ceil` when shrinking.
    ByDirection,
}

/// How the pixels around a coordinate are blended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Filter {
    /// The free coefficient of Keys's cubic, or `None` for linear interpolation.
    pub cubic: Option<f64>,
    /// Whether the filter widens as the image shrinks.
    pub antialiases: bool,
    /// Whether taps beyond the image are dropped, rather than reading its edge.
    pub drops_outside: bool,
}

impl Filter {
    fn radius(self) -> f64 {
        if self.cubic.is_some() { 2.0 } else { 1.0 }
    }

    fn weight(self, distance: f64) -> f64 {
        let d = distance.abs();
        match self.cubic {
            _ if d >= self.radius() => 0.0,
            None => 1.0 - d,
            Some(a) if d < 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            Some(a) => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
        }
    }
}

/// The resizing of one axis. Unless `output` is 0, `input` is not, and `scale` is positive.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sampling {
    pub input: usize,
    pub output: usize,
    /// About `output / input`, before the output's size was rounded.
    pub scale: f64,
    /// The bounds for [`Alignment::Crop`], as fractions of the axis.
    pub region: [f64; 2],
    pub alignment: Alignment,
}

impl Sampling {
    pub(super) fn is_identity(&self) -> bool {
        self.input == self.output && self.scale == 1.0 && self.region == [0.0, 1.0]
    }

    /// Into how many equal parts a linear blend's weights divide, if the axis grows by a power of two.
    pub(super) fn parts(&self) -> Option<usize> {
        let factor = self.scale as usize;
        let is_exact = factor.is_power_of_two()
            && factor as f64 == self.scale
            && self.input.checked_mul(factor) == Some(self.output);
        match self.alignment {
            _ if self.is_identity() => Some(1),
            _ if !is_exact => None,
            Alignment::Asymmetric => Some(factor),
            Alignment::HalfPixel | Alignment::HalfPixelSymmetric | Alignment::PytorchHalfPixel => {
                Some(2 * factor)
            }
            Alignment::OutputHalfPixel | Alignment::Corners | Alignment::Crop => None,
        }
    }

    /// The pixel that `position` copies, or `None` if it lies outside a cropped input.
    pub(super) fn nearest(&self, rule: Nearest, position: usize) -> Option<usize> {
        let at = self.coordinate(position)?;
        let rounded = match rule {
            Nearest::HalfDown => (at - 0.5).ceil(),
            Nearest::HalfUp => (at + 0.5).floor(),
            Nearest::Ceil => at.ceil(),
            Nearest::ByDirection if self.scale < 1.0 => at.ceil(),
            Nearest::Floor | Nearest::ByDirection => at.floor(),
        };
        Some((rounded as usize).min(self.input - 1))
    }

    /// Lists the pixels that `position` blends, with their weights: none if it lies outside a cropped input.
    pub(super) fn taps(&self, filter: Filter, position: usize, taps: &mut Vec<(usize, f64)>) {
        taps.clear();
        if self.is_identity() {
            return taps.push((position, 1.0));
        }
        let Some(at) = self.coordinate(position) else { return };
        let squeeze = if filter.antialiases { self.scale.min(1.0) } else { 1.0 };
        let reach = filter.radius() / squeeze;
        for pixel in (at - reach).ceil() as i64..=(at + reach).floor() as i64 {
            let weight = filter.weight((pixel as f64 - at) * squeeze);
            let inside = pixel.clamp(0, self.input as i64 - 1);
            // A weight of zero must not turn an infinite neighbour into NaN.
            if weight != 0.0 && (inside == pixel || !filter.drops_outside) {
                taps.push((inside as usize, weight));
            }
        }
        let total: f64 = taps.iter().map(|tap| tap.1).sum();
        taps.iter_mut().for_each(|tap| tap.1 /= total);
    }

    fn coordinate(&self, position: usize) -> Option<f64> {
        let (at, input, output) = (position as f64, self.input as f64, self.output as f64);
        // A power of two has no rounding to undo.
        let is_exact = self.parts().is_some();
        let unscaled = |at: f64| if is_exact { at / self.scale } else { snap(at / self.scale) };
        Some(match self.alignment {
            Alignment::PytorchHalfPixel | Alignment::Corners if self.output == 1 => 0.0,
            Alignment::HalfPixel | Alignment::PytorchHalfPixel => unscaled(at + 0.5) - 0.5,
            Alignment::HalfPixelSymmetric => {
                unscaled(at + 0.5 - output / 2.0) + (input - 1.0) / 2.0
            }
            Alignment::OutputHalfPixel => unscaled(at + 0.5),
            Alignment::Corners => at * (input - 1.0) / (output - 1.0),
            Alignment::Asymmetric => unscaled(at),
            Alignment::Crop => {
                let [start, end] = self.region;
                let along = if self.output == 1 { 0.5 } else { at / (output - 1.0) };
                let at = snap((start + along * (end - start)) * (input - 1.0));
                return (0.0..=input - 1.0).contains(&at).then_some(at);
            }
        })
    }
}

/// Undoes the rounding of a float32 scale where it would pick another pixel: 3 / 0.6 is to be 5.
fn snap(coordinate: f64) -> f64 {
    let tie = (2.0 * coordinate).round() / 2.0;
    let error = coordinate.abs() * f64::from(f32::EPSILON) / 2.0;
    if (coordinate - tie).abs() <= error { tie } else { coordinate }
}
