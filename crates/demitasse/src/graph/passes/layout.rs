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
use crate::ops::quantize::MultiThreshold;
use crate::ops::reduce::Reduce;
use crate::ops::shape::{Concat, Pad, ReshapeTo, Transpose};
use crate::ops::{List, Role, evaluate_one, resolve_axis};
use crate::tensor::{Shape, Tensor};

pub(super) fn layout(cx: Context, graph: &mut Graph) -> Result<()> {
    let mut transposes = HashMap::new();
    graph.rewrite(|graph, node| {
        let is_typed =
            node.inputs.iter().chain(&node.outputs).all(|&value| graph.type_of(value).is_some());
        if !is_typed || node.outputs.len() != 1 {
            return Ok(None);
        }
        let mut mover = Mover { cx, graph, origin: &node.origin, transposes: &mut transposes };
        if let Some(transpose) = node.op.downcast::<Transpose>() {
            let axes = transpose.axes(mover.shape(node.inputs[0]).len())?;
            return mover.transpose(node.inputs[0], &axes).map(Some);
        }
        if let Some(ReshapeTo(shape)) = node.op.downcast() {
            return mover.reshape(node.inputs[0], shape).map(Some);
        }
        if node.op.downcast::<MultiThreshold>().is_some() {
            return mover.lift_thresholds(node);
        }
        if let Some(layer) = node.op.downcast::<Layer>() {
            return mover.absorb_pad(node, layer);
        }
        if node.op.downcast::<Pad>().is_some() {
            return mover.lift_by_renaming_axes(node, 3);
        }
        if let Some(Reduce { keeps_axes: true, .. }) = node.op.downcast() {
            return mover.lift_by_renaming_axes(node, 1);
        }
        match node.op.role() {
            Role::Pointwise(_) => mover
                .lift_above_transpose(node)?
                .map_or_else(|| mover.lift_above_reshape(node), |done| Ok(Some(done))),
            _ if node.op.downcast::<Concat>().is_some() => mover.lift_above_transpose(node),
            _ => Ok(None),
        }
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
        match self.graph.produced_by(value)? {
            (Transpose::Axes(axes), node) => Some((node.inputs[0], axes.clone())),
            _ => None,
        }
    }

    fn reshaped_from(&self, value: Value) -> Option<Value> {
        self.graph.produced_by::<ReshapeTo>(value).map(|(_, node)| node.inputs[0])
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
        Ok(self.graph.add_node(self.origin, Arc::clone(&node.op), inputs, 1)?[0])
    }

    /// Runs a pointwise node or a concatenation before the transpose of one of its inputs.
    fn lift_above_transpose(&mut self, node: &Node) -> Result<Option<Value>> {
        let (result, concat) = (node.outputs[0], node.op.downcast::<Concat>());
        let leaders = node
            .inputs
            .iter()
            .filter(|&&input| concat.is_some() || have_one_shape(self.graph, input, result));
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
        let lifted = match concat {
            Some(concat) => {
                let axis = axes[resolve_axis(concat.axis, axes.len())?] as i64;
                self.graph.add(self.origin, Concat { axis }, &inputs)?
            }
            None => self.repeat(node, &inputs)?,
        };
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

    /// Runs a node that keeps its input's rank before that input's transpose. The node's input at
    /// `position` lists the axes that it works on.
    fn lift_by_renaming_axes(&mut self, node: &Node, position: usize) -> Result<Option<Value>> {
        let listed = node.inputs.get(position).and_then(|&listed| self.graph.constant(listed));
        let Some(((source, axes), listed)) = self.transposed_from(node.inputs[0]).zip(listed)
        else {
            return Ok(None);
        };
        let mut listed = listed.view().to_integers("axes")?;
        // To a pad, an empty list is every axis in order. To a reduction, order does not matter.
        if listed.is_empty() && node.op.downcast::<Pad>().is_some() {
            listed.extend(0..axes.len() as i64);
        }
        let renamed = listed.iter().map(|&axis| Ok(axes[resolve_axis(axis, axes.len())?] as i64));
        let mut inputs = node.inputs.clone();
        inputs[0] = source;
        inputs[position] = self.graph.add_constant(Tensor::vector(renamed.collect::<Result<_>>()?));
        let lifted = self.repeat(node, &inputs)?;
        self.transpose(lifted, &axes).map(Some)
    }

    /// Lets a layer add the zeros of the pad before it, which may lie above a transpose.
    fn absorb_pad(&mut self, node: &Node, layer: &Layer) -> Result<Option<Value>> {
        let in_order = || (node.inputs[0], (0..self.shape(node.inputs[0]).len()).collect());
        let (padded, axes) = self.transposed_from(node.inputs[0]).unwrap_or_else(in_order);
        let absorbed = self.graph.produced_by::<Pad>(padded).and_then(|(pad, pad_node)| {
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

/// The shape in which an `operand` that broadcasts against `result` faces the same elements of `source`.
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
