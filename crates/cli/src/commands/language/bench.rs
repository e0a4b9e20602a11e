//! `demitasse bench`, for a language model: a prompt from an empty cache, then single tokens.

use std::time::Instant;

use anyhow::{Result, ensure};
use demitasse::{Options, Session};
use serde_json::json;

use super::file::check_flags;
use crate::arguments::{Bench, first_given};
use crate::display::{self, Progress};

const PROMPT_TOKENS: usize = 128;
const STEPS: usize = 32;
const RUNS: usize = 3;

pub(crate) fn bench(arguments: &Bench, options: &Options) -> Result<String> {
    let Bench { model, inputs, runs, prompt_tokens, json } = arguments;
    check_flags(model, inputs, first_given([("--input", !inputs.files.is_empty())]))?;
    let model = options.load_language_model(&model.path)?;
    let (context, runs) = (model.context(), runs.map_or(RUNS, usize::from));
    let len = prompt_tokens.map_or(PROMPT_TOKENS.min(context.div_ceil(2)), usize::from);
    ensure!(len < context, "a prompt of {len} tokens leaves no room in the context of {context}");
    let steps = STEPS.min(context - len);
    let mut random = fastrand::Rng::with_seed(0);
    let token = |_| random.usize(..model.vocabulary_size()) as u32;
    let tokens = Vec::from_iter((0..len + steps).map(token));
    let (prompt, answer) = tokens.split_at(len);

    let (mut session, bar) = (model.session(), Progress::new()?);
    // The first feed of each size makes its plan.
    rate(&mut session, [prompt, &answer[..1]])?;
    let (mut prompts, mut singles) = (Vec::new(), Vec::new());
    for run in 0..runs {
        let _ = bar.report(run + 1, runs + 1);
        session.rewind(0)?;
        prompts.push(rate(&mut session, [prompt])?);
        singles.push(rate(&mut session, answer.chunks(1))?);
    }
    let [prompt_rate, token_rate] = [prompts, singles].map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[rates.len() / 2]
    });

    let (threads, instruction_set) = (demitasse::get_num_threads(), demitasse::instruction_set()?);
    let features = demitasse::cpu_features()?;
    if *json {
        return Ok(display::json(&json!({
            "threads": threads,
            "instruction_set": instruction_set,
            "cpu_features": features,
            "runs": runs,
            "prompt_tokens": len,
            "prompt_tokens_per_second": prompt_rate,
            "generated_tokens": steps,
            "generated_tokens_per_second": token_rate,
        })));
    }
    let features = display::labelled("features ", &features.join(" "));
    Ok(format!(
        "threads  {threads}, with {instruction_set}\n\
         {features}\
         runs     {runs}, of which these are the medians\n\
         prompt   {prompt_rate:.1} tokens a second, over {len} at once\n\
         answer   {token_rate:.1} tokens a second, over the next {steps} one by one\n"
    ))
}

/// Tokens a second.
fn rate<'a>(session: &mut Session, feeds: impl IntoIterator<Item = &'a [u32]>) -> Result<f64> {
    let (start, before) = (Instant::now(), session.len());
    for tokens in feeds {
        session.feed(tokens)?;
    }
    Ok((session.len() - before) as f64 / start.elapsed().as_secs_f64())
}
