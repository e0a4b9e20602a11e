//! What a program remembers of one sequence from run to run.

use super::execute::{Inputs, Scratch, execute};
use super::program::Program;
use crate::context::Context;
use crate::error::Result;
use crate::ops::state::NodeStates;
use crate::tensor::{Tensor, TensorView};

/// The states of a program's nodes, which runs update in place. Their length is no part of any shape,
/// so one plan serves every position. Any number of these may share a program, and each counts
/// against its memory limit as if it were the only one.
#[derive(Default)]
pub(crate) struct State {
    nodes: NodeStates,
    scratch: Scratch,
}

impl State {
    /// The tokens that it has taken in.
    pub(crate) fn len(&self) -> usize {
        self.nodes.len
    }

    /// Runs `program` on the next so many `tokens`, given `inputs` in its graph's order. After an
    /// error or a stop, the state is as it was.
    pub(crate) fn run(
        &mut self,
        cx: Context,
        program: &Program,
        (inputs, tokens): (&[TensorView], usize),
    ) -> Result<Vec<Tensor>> {
        let types = Vec::from_iter(inputs.iter().map(|input| input.tensor_type()));
        let plan = program.plan(cx, &types, None, true)?;
        let outputs = program.with_float_fallback(cx, &plan, None, |plan| {
            let (inputs, nodes) = (&mut Inputs::Borrowed(inputs), Some(&mut self.nodes));
            execute(cx, plan, inputs, nodes, &mut self.scratch, &mut |_, _| Ok(()))
        })?;
        self.nodes.len += tokens;
        Ok(outputs)
    }

    /// Keeps at most the first `len` tokens, and tells how many it kept. A recurrent node cannot go
    /// back to every length, so the caller may have to run the tokens from there to `len` again.
    pub(crate) fn rewind(&mut self, len: usize) -> usize {
        self.nodes.rewind(len)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use half::f16;

    use super::*;
    use crate::ErrorKind;
    use crate::graph::passes::PassOptions;
    use crate::graph::{Graph, Origin, Terminal};
    use crate::limits::Memory;
    use crate::ops::attention::{Attention, Heads, Scoring};
    use crate::ops::state::{NodeState, StateId};
    use crate::stop::Stop;

    const HEADS: Heads = Heads { queries: 4, keys: 2 };
    const WIDTH: usize = 20;
    const TOKENS: usize = 600;

    /// Two attentions, the second with a window.
    fn program(limit: usize) -> Program {
        let mut graph = Graph::new(Memory::new(Some(limit)));
        let inputs = ["q", "k", "v"].map(|name| graph.add_input(name));
        let origin = Arc::new(Origin { name: "node".into(), operator: "test".into() });
        for (name, window) in [("all", None), ("near", Some(270))] {
            let op = Attention::cached(HEADS, window, Scoring::default());
            let value = graph.add(&origin, op, &inputs).unwrap();
            graph.outputs.push(Terminal::untyped(name, value));
        }
        Program::new(
            Context::current().unwrap(),
            graph,
            PassOptions { optimize: true, ..Default::default() },
        )
        .unwrap()
    }

    /// Rows of the queries, the keys or the values, by `part`.
    fn rows(part: usize, tokens: Range<usize>) -> Tensor {
        let len = WIDTH * if part == 0 { HEADS.queries } else { HEADS.keys };
        let row = |token: usize| {
            let mut random = fastrand::Rng::with_seed((3 * token + part) as u64);
            (0..len).map(move |_| 4.0 * random.f32() - 2.0)
        };
        Tensor::new(&[tokens.len(), len], tokens.flat_map(row).collect::<Vec<_>>()).unwrap()
    }

    /// Takes in the tokens up to `end`, and gives both results for the `last` of them.
    fn feed(
        cx: Context,
        program: &Program,
        state: &mut State,
        [end, last]: [usize; 2],
    ) -> Result<[Vec<f32>; 2]> {
        let start = state.len();
        let inputs = [rows(0, end - last..end), rows(1, start..end), rows(2, start..end)];
        let outputs =
            state.run(cx, program, (&inputs.each_ref().map(Tensor::view), end - start))?;
        Ok([0, 1].map(|index| outputs[index].as_slice().unwrap().to_vec()))
    }

    fn reference(token: usize, window: usize) -> Vec<f64> {
        let seen = (token + 1).saturating_sub(window)..token + 1;
        let [keys, values] = [1, 2].map(|part| {
            let rounded = |&x: &f32| f16::from_f32(x).to_f64();
            Vec::from_iter(rows(part, seen.clone()).as_slice().unwrap().iter().map(rounded))
        });
        let (queries, mut out) = (rows(0, token..token + 1), Vec::new());
        for (head, query) in queries.as_slice::<f32>().unwrap().chunks(WIDTH).enumerate() {
            let start = |key: usize| (key * HEADS.keys + head / 2) * WIDTH;
            let terms = Vec::from_iter((0..seen.len()).map(|key| {
                let products =
                    query.iter().zip(&keys[start(key)..]).map(|(&a, b)| f64::from(a) * b);
                (products.sum::<f64>() / (WIDTH as f64).sqrt()).exp()
            }));
            out.extend((0..WIDTH).map(|channel| {
                let mixed =
                    terms.iter().enumerate().map(|(key, term)| term * values[start(key) + channel]);
                mixed.sum::<f64>() / terms.iter().sum::<f64>()
            }));
        }
        out
    }

    #[test]
    fn a_result_is_right_and_the_same_however_tokens_are_fed_on_any_threads() {
        let (program, row) = (program(usize::MAX), HEADS.queries * WIDTH);
        for cx in Context::all() {
            let whole = feed(cx.serial(), &program, &mut State::default(), [TOKENS; 2]).unwrap();
            for (results, window) in whole.iter().zip([usize::MAX, 270]) {
                for token in [0, 256, TOKENS - 1] {
                    for (&actual, expected) in
                        results[token * row..].iter().zip(reference(token, window))
                    {
                        assert!((f64::from(actual) - expected).abs() < 1e-5, "token {token}");
                    }
                }
            }
            let mut state = State::default();
            for [end, last] in
                [[1, 1], [200, 0], [255, 55], [258, 3], [530, 100], [531, 1], [600, 2]]
            {
                let parts = feed(cx, &program, &mut state, [end, last]).unwrap();
                for (part, whole) in parts.iter().zip(&whole) {
                    assert_eq!(part[..], whole[(end - last) * row..end * row], "{cx:?}, {end}");
                }
            }
            assert_eq!(state.rewind(250), 250);
            let [again, _] = feed(cx, &program, &mut state, [251, 1]).unwrap();
            assert_eq!(again, whole[0][250 * row..251 * row]);
        }
    }

    #[test]
    fn a_stop_or_the_memory_limit_leaves_the_state_as_it_was() {
        // A tile takes 26 KB for each of four heads, and a run's scratch about 50 KB.
        let (cx, program) = (Context::current().unwrap().serial(), program(600_000));
        let expected = feed(cx, &program, &mut State::default(), [260, 1]).unwrap();
        let mut state = State::default();
        feed(cx, &program, &mut state, [250, 1]).unwrap();
        let bytes = state.nodes.bytes();
        let error = feed(cx, &program, &mut state, [2000, 1]).unwrap_err();
        assert!(error.to_string().contains("growing the cache to 2000 tokens"), "{error}");
        for allowed in 0.. {
            assert_eq!((state.len(), state.nodes.bytes()), (250, bytes));
            let polls = AtomicUsize::new(0);
            let condition = || polls.fetch_add(1, Ordering::Relaxed) == allowed;
            let stop = Stop::new(None, Some(&condition));
            match feed(Context { stop: stop.as_ref(), ..cx }, &program, &mut state, [260, 1]) {
                Ok(results) => return assert!(results == expected && allowed >= 3),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Interrupted),
            }
        }
    }

    #[test]
    fn a_rewind_goes_back_to_a_length_that_every_node_can_reach() {
        /// Can go back only to multiples of its number.
        #[derive(Debug)]
        struct Checkpoints(usize);

        impl NodeState for Checkpoints {
            fn bytes(&self) -> usize {
                0
            }

            fn reachable(&self, len: usize) -> usize {
                len - len % self.0
            }

            fn truncate(&mut self, len: usize) {
                assert!(len.is_multiple_of(self.0));
            }
        }

        let mut state = State::default();
        state.nodes.len = 36;
        for step in [4, 6] {
            state.nodes.get(StateId::unique(), || Checkpoints(step));
        }
        assert_eq!([99, 35, 11].map(|len| state.rewind(len)), [36, 24, 0]);
    }
}
