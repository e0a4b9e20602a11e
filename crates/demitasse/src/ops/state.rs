//! What nodes keep from one run to the next, for a model that reads a sequence some tokens at a time.

use std::any::Any;
use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::context::Context;
use crate::error::{Result, bail};
use crate::tensor::{TensorView, TensorViewMut};

/// What one node remembers of the tokens so far.
pub(crate) trait NodeState: Any + Debug + Send + Sync {
    fn bytes(&self) -> usize;

    /// The greatest length up to `len` that it can go back to. That must be `len` itself if `len` is
    /// 0, its own length, or its length before the latest run, even one that failed halfway.
    fn reachable(&self, len: usize) -> usize;

    /// Goes back to a length that is [reachable](Self::reachable).
    fn truncate(&mut self, len: usize);
}

/// An operator whose results depend on earlier runs.
pub(crate) trait Stateful: Debug {
    /// Takes the place of `Operator::run`. The growth of a state must first fit the context's memory.
    fn advance(
        &self,
        cx: Context,
        states: &mut NodeStates,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
    ) -> Result<()>;
}

/// Names a node's state in every plan that has the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StateId(u64);

impl StateId {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The states of a graph's nodes, for one sequence.
#[derive(Debug, Default)]
pub(crate) struct NodeStates {
    /// The tokens of the runs that have finished, which is the position of a run's first token.
    pub len: usize,
    nodes: HashMap<StateId, Box<dyn NodeState>>,
}

impl NodeStates {
    /// A node's state, which `empty` makes for its first run.
    pub(crate) fn get<S: NodeState>(&mut self, id: StateId, empty: impl FnOnce() -> S) -> &mut S {
        let state: &mut dyn Any = &mut **self.nodes.entry(id).or_insert_with(|| Box::new(empty()));
        state.downcast_mut().expect("an id belongs to one operator")
    }

    pub(crate) fn bytes(&self) -> usize {
        self.nodes.values().map(|node| node.bytes()).sum()
    }

    /// Goes back to the greatest length up to `len` that every node can, and returns it.
    pub(crate) fn rewind(&mut self, len: usize) -> usize {
        self.len = self.len.min(len);
        while let Some(earlier) =
            self.nodes.values().map(|node| node.reachable(self.len)).find(|&own| own < self.len)
        {
            self.len = earlier;
        }
        self.nodes.values_mut().for_each(|node| node.truncate(self.len));
        self.len
    }
}

/// The outcome of running a [`Stateful`] operator with no state.
pub(crate) fn refuse_stateless_run() -> Result<()> {
    bail!(Value, "the operator depends on earlier tokens, so it must run in a session")
}
