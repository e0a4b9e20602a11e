//! Keeps images channels-last from one layer to the next.
//!
//! Importers wrap each image operator in a pair of transposes. This pass moves transposes and
//! reshapes below the operators that do not care about order, until they meet and cancel.

use std::collections::HashMap;
use std::sync::Arc;

use super::have_one_shape;
use crate::context::Context;
use crate::error::Result;
use crate::graph::{Graph, Node, Origin, Value};
use crate::ops::layers::Layer;
use crate::ops::shape::{ReshapeTo, Transpose};
use crate::ops::{Hoisted, Kind, List, Role, evaluate_one};
use crate::tensor::{Shape, Tensor};

pub(super) fn layout(cx: Context, graph: &mut Graph) -> Result<()> {
    let mut transposes = HashMap::new();
    graph.rewrite(|graph, node| {
        let is_typed =
            node.inputs.iter().chain(&node.outputs).all(|&value| graph.type_of(value).is_some());
        if !is_typed || node.inputs.is_empty() {
            return Ok(List::new());
        }
        let mut mover = Mover { cx, graph, origin: &node.origin, transposes: &mut transposes };
        let moved = match (node.op.kind(), node.op.role()) {
            (Kind::Transpose(transpose), _) => {
                let axes = transpose.axes(mover.shape(node.inputs[0]).len())?;
                Some(mover.transpose(node.inputs[0], &axes)?)
            }
            (_, Role::Reshape) => {
                Some(mover.reshape(node.inputs[0], &mover.shape(node.outputs[0]))?)
            }
            (Kind::MultiThreshold, _) => mover.lift_thresholds(node)?,
            (Kind::Layer(layer), _) => mover.absorb_pad(node, layer)?,
            (Kind::Concat { .. }, _) => mover.lift_above_transpose(node)?,
            (_, Role::Pointwise(_)) => match mover.lift_above_transpose(node)? {
                None => mover.lift_above_reshape(node)?,
                lifted => lifted,
            },
            _ => return mover.lift_by_renaming_axes(node),
        };
        Ok(List::from_iter(moved))
    })
}

struct Mover<'a> {
    cx: Context<'a>,
    graph: &'a mut Graph,
    origin: &'a Arc<Origin>,
    /// The transposes that have been added, by input and axes, for other readers to share.
    transposes: &'a mut HashMap<(Value, Shape), Value>,
}

impl Mover<'_> {
    fn shape(&self, value: Value) -> Shape {
        self.graph.type_of(value).map(|known| known.shape.clone()).unwrap_or_default()
    }

    fn len(&self, value: Value) -> usize {
        self.shape(value).iter().product()
    }

    /// The value that `value` is a transpose of, and the axes.
    fn transposed_from(&self, value: Value) -> Option<(Value, Shape)> {
        match self.graph.source(value) {
            (Kind::Transpose(Transpose::Axes(axes)), inputs) => Some((inputs[0], axes.clone())),
            _ => None,
        }
    }

    fn reshaped_from(&self, value: Value) -> Option<Value> {
        let node =
            self.graph.producer(value).filter(|node| matches!(node.op.role(), Role::Reshape))?;
        self.graph.type_of(node.inputs[0]).map(|_| node.inputs[0])
    }

    /// Transposes `value` with as little work as can be.
    fn transpose(&mut self, value: Value, axes: &[usize]) -> Result<Value> {
        let (value, axes) = match self.transposed_from(value) {
            Some((source, earlier)) => (source, axes.iter().map(|&axis| earlier[axis]).collect()),
            None => (value, Shape::from_slice(axes)),
        };
        let shape = self.shape(value);
        if axes.iter().filter(|&&axis| shape[axis] != 1).is_sorted() {
            return self.reshape(value, &axes.iter().map(|&axis| shape[axis]).collect::<Shape>());
        }
        if let Some(&shared) = self.transposes.get(&(value, axes.clone())) {
            return Ok(shared);
        }
        let transpose = Transpose::Axes(axes.clone());
        let moved = match self.graph.constant(value) {
            Some(constant) => {
                let moved = evaluate_one(self.cx, &transpose, &[constant.view()])?;
                self.graph.add_constant(moved)
            }
            None => self.graph.add(self.origin, transpose, &[value])?,
        };
        self.transposes.insert((value, axes), moved);
        Ok(moved)
    }

    fn reshape(&mut self, value: Value, shape: &[usize]) -> Result<Value> {
        let value = self.reshaped_from(value).unwrap_or(value);
        match self.graph.constant(value) {
            _ if self.shape(value).as_slice() == shape => Ok(value),
            Some(constant) => {
                let reshaped = constant.reshape(shape)?;
                Ok(self.graph.add_constant(reshaped))
            }
            None => self.graph.add(self.origin, ReshapeTo(shape.into()), &[value]),
        }
    }

    /// `value`, with leading axes of size 1 up to `rank`.
    fn with_rank(&mut self, value: Value, rank: usize) -> Result<Value> {
        let mut shape = self.shape(value);
        shape.insert_many(0, std::iter::repeat_n(1, rank - shape.len()));
        self.reshape(value, &shape)
    }

    fn repeat(&mut self, node: &Node, inputs: &[Value]) -> Result<Value> {
        Ok(self.graph.repeat(node, inputs)?[0])
    }

    /// Runs a pointwise node or a concatenation before the transpose of one of its inputs.
    fn lift_above_transpose(&mut self, node: &Node) -> Result<Option<Value>> {
        let (result, joins) = (node.outputs[0], matches!(node.op.kind(), Kind::Concat { .. }));
        let leaders =
            node.inputs.iter().filter(|&&input| joins || have_one_shape(self.graph, input, result));
        let Some((leader, axes)) =
            leaders.into_iter().find_map(|&input| self.transposed_from(input))
        else {
            return Ok(None);
        };
        let mut inverse = axes.clone();
        axes.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
        let follows_cheaply = |&input: &Value| {
            self.graph.constant(input).is_some()
                || self.len(input) < self.len(leader)
                || self.transposes.contains_key(&(input, inverse.clone()))
                || self.transposed_from(input).is_some_and(|(_, own)| own == axes)
        };
        if !node.inputs.iter().all(follows_cheaply) {
            return Ok(None);
        }
        let mut inputs = List::new();
        for &input in &node.inputs {
            let input = self.with_rank(input, axes.len())?;
            inputs.push(self.transpose(input, &inverse)?);
        }
        let op = node.op.before_transpose(&axes, &[]).and_then(|hoisted| hoisted.op);
        let lifted =
            self.graph.add_node(self.origin, op.unwrap_or(Arc::clone(&node.op)), &inputs, 1)?[0];
        self.transpose(lifted, &axes).map(Some)
    }

    /// Runs a pointwise node before the reshape of one of its inputs.
    fn lift_above_reshape(&mut self, node: &Node) -> Result<Option<Value>> {
        let result = self.shape(node.outputs[0]);
        let leaders = node.inputs.iter().filter(|&&input| self.shape(input) == result);
        let Some(source) = leaders
            .into_iter()
            .find_map(|&input| self.reshaped_from(input))
            .map(|source| self.shape(source))
        else {
            return Ok(None);
        };
        let shapes = node
            .inputs
            .iter()
            .map(|&input| shape_before_reshape(&self.shape(input), &result, &source));
        let Some(shapes) = shapes.collect::<Option<List<Shape>>>() else {
            return Ok(None);
        };
        let inputs =
            node.inputs.iter().zip(&shapes).map(|(&input, shape)| self.reshape(input, shape));
        let inputs = inputs.collect::<Result<List<Value>>>()?;
        let lifted = self.repeat(node, &inputs)?;
        self.reshape(lifted, &result).map(Some)
    }

    /// Runs a node that works on some axes of its first input before that input's transpose.
    fn lift_by_renaming_axes(&mut self, node: &Node) -> Result<List<Value>> {
        let Some((source, axes)) = self.transposed_from(node.inputs[0]) else {
            return Ok(List::new());
        };
        let constants: Vec<_> =
            node.inputs.iter().map(|&input| self.graph.constant(input)).collect();
        let Some(Hoisted { op, listed, axes }) = node.op.before_transpose(&axes, &constants) else {
            return Ok(List::new());
        };
        let mut inputs = node.inputs.clone();
        inputs[0] = source;
        if let Some((position, listed)) = listed {
            inputs[position] = self.graph.add_constant(Tensor::vector(listed));
        }
        let op = op.unwrap_or(Arc::clone(&node.op));
        let lifted = self.graph.add_node(self.origin, op, &inputs, node.outputs.len())?;
        lifted.into_iter().map(|lifted| self.transpose(lifted, &axes)).collect()
    }

    /// Lets a layer add the zeros of the pad before it, which may lie above a transpose.
    fn absorb_pad(&mut self, node: &Node, layer: &Layer) -> Result<Option<Value>> {
        let in_order = || (node.inputs[0], (0..self.shape(node.inputs[0]).len()).collect());
        let (padded, axes) = self.transposed_from(node.inputs[0]).unwrap_or_else(in_order);
        let absorbed = self.graph.producer(padded).and_then(|pad_node| {
            let Kind::Pad(pad) = pad_node.op.kind() else { return None };
            pad_node.inputs[1..]
                .iter()
                .try_for_each(|&input| self.graph.constant(input).map(drop))?;
            let added = pad.added_zeros(&self.graph.operands(pad_node)?)?;
            let added: Vec<[usize; 2]> = axes.iter().map(|&axis| added[axis]).collect();
            Some((layer.after_padding(&added)?, pad_node.inputs[0]))
        });
        let Some((layer, image)) = absorbed else { return Ok(None) };
        let image = self.transpose(image, &axes)?;
        self.graph.add(self.origin, layer, &[image]).map(Some)
    }

    /// Thresholds follow the last axis, so unless there is one row of them, that axis must stay last.
    fn lift_thresholds(&mut self, node: &Node) -> Result<Option<Value>> {
        let (x, table) = (node.inputs[0], node.inputs[1]);
        let (shape, has_one_row) = (self.shape(x), self.shape(table)[0] == 1);
        if let Some((source, axes)) = self.transposed_from(x).filter(|_| has_one_row) {
            let lifted = self.repeat(node, &[source, table])?;
            return self.transpose(lifted, &axes).map(Some);
        }
        if let Some(source) = self
            .reshaped_from(x)
            .filter(|&source| has_one_row || self.shape(source).last() == shape.last())
        {
            let lifted = self.repeat(node, &[source, table])?;
            return self.reshape(lifted, &shape).map(Some);
        }
        Ok(None)
    }
}

/// For an `operand` that broadcasts against `result`, a reshape of `source`: the shape that lines it up
/// with the same elements before the reshape.
fn shape_before_reshape(operand: &[usize], result: &[usize], source: &[usize]) -> Option<Shape> {
    let len: usize = operand.iter().product();
    if len == result.iter().product() && !result.contains(&0) {
        return Some(source.into());
    }
    if len == 1 {
        return Some(Shape::new());
    }
    // Otherwise the reshape must only add and remove axes of size 1.
    if !result.iter().filter(|&&size| size != 1).eq(source.iter().filter(|&&size| size != 1)) {
        return None;
    }
    let aligned = std::iter::repeat_n(&1, result.len() - operand.len()).chain(operand);
    let mut sizes = aligned.zip(result).filter(|&(_, &size)| size != 1).map(|(&own, _)| own);
    source.iter().map(|&size| if size == 1 { Some(1) } else { sizes.next() }).collect()
}
