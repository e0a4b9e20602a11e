//! The operators of nodes that have bodies. They only describe the node: the executor runs the bodies.
//!
//! An importer writes a body's nodes in line, after an [`Enter`](Control::Enter) and before the node that
//! owns them, so that the passes at load see every weight once. The owner's inputs then end with each
//! body's marker and results. Once the bodies are graphs of their own, those give way to the outer values
//! that the bodies read.

use crate::context::Context;
use crate::error::{Error, Result, Signal};
use crate::ops::{Kind, List, Operand, Operator};
use crate::tensor::{DType, Shape, TensorType, TensorView, TensorViewMut};

#[derive(Debug)]
pub(crate) enum Control {
    /// Starts a body that is in line. The outputs are its marker, and then its own inputs.
    Enter,
    /// Runs the first body if the first input is true, and else the second, on the other inputs.
    If,
    Loop(Loop),
    /// Runs its body on its inputs. That is the part of a graph whose sizes depend on values.
    Rest,
}

/// Inputs: the most turns, whether to start, and the first of each carried value. The body takes the
/// turn's number in place of the first. It gives whether to go on, the carried values, and a part of each
/// scan. The outputs are the last carried values, and then the scans.
#[derive(Debug)]
pub(crate) struct Loop {
    pub carried: usize,
    /// The shapes in which the body takes the turn's number and the condition. Each has one element.
    pub counter_shapes: [Shape; 2],
    pub scans: Vec<Scan>,
}

/// An output that collects a part from every turn.
#[derive(Debug)]
pub(crate) struct Scan {
    /// What the file says of a part. It matters only if there are no turns.
    pub declared: TensorType,
    /// Whether the parts are joined along their first axis, and not along a new one.
    pub concatenates: bool,
}

impl Control {
    /// The value of a condition.
    pub(crate) fn is_true(condition: TensorView) -> Result<bool> {
        Operand::from(condition).require_single("the condition", DType::Bool)?;
        Ok(condition.as_bytes() != [0])
    }
}

impl Loop {
    /// The value of the first input.
    pub(crate) fn most_turns(count: TensorView) -> Result<i64> {
        Operand::from(count).require_single("the trip count", DType::I64)?;
        Ok(count.values()[0])
    }

    /// The types of the turn's number and of the condition, as the body takes them.
    pub(crate) fn counter_types(&self) -> [TensorType; 2] {
        let [turn, condition] = &self.counter_shapes;
        [TensorType::new(DType::I64, turn), TensorType::new(DType::Bool, condition)]
    }
}

impl Operator for Control {
    fn infer(&self, _: &[Operand]) -> Result<List<TensorType>> {
        Err(Error::from_signal(Signal::NeedsValues))
    }

    fn run(&self, _: Context, _: &[TensorView], _: &mut [TensorViewMut]) -> Result<()> {
        unreachable!("the executor runs the bodies")
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Enter => "Enter",
            Self::If => "If",
            Self::Loop(_) => "Loop",
            Self::Rest => "Rest",
        }
    }

    fn kind(&self) -> Kind<'_> {
        Kind::Control(self)
    }
}
