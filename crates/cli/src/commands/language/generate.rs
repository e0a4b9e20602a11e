//! `demitasse generate`.

use std::io::{self, BufRead, ErrorKind, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use demitasse::{GenerateOptions, Generation, Message, Options, RunOptions, Session, Tokenizer};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use super::file::read_text;
use crate::arguments::Generate;
use crate::display::{self, Progress, tell};
use crate::remarks::describe;

/// Prints the answers itself, and so returns no text.
pub(crate) fn generate(arguments: &Generate, options: &Options) -> Result<String> {
    let context = arguments.context.map(usize::from);
    let options = context.into_iter().fold(options.clone(), Options::context);
    let model = options.load_language_model(&arguments.model)?;
    let tokenizer = model.tokenizer()?;
    let mut writer = Writer {
        session: model.session(),
        options: generate_options(arguments),
        is_interrupted: Arc::default(),
    };
    let mut messages =
        Vec::from_iter(arguments.system.iter().map(|text| Message::new("system", text)));
    let has_template = tokenizer.chat_template().is_some();
    ensure!(
        has_template || arguments.raw || arguments.prompt.is_some() && messages.is_empty(),
        "{:?} has no chat template, so it can only continue a PROMPT, with no --system",
        arguments.model
    );
    let outcome = match &arguments.prompt {
        None if arguments.raw => {
            writer.answer(&tokenizer.encode_prompt(&read_text(io::stdin(), "standard input")?)?)
        }
        None => chat(&mut writer, tokenizer, messages).map(|()| String::new()),
        Some(prompt) if has_template && !arguments.raw => {
            messages.push(Message::new("user", prompt));
            writer.answer(&tokenizer.encode_chat(&messages)?)
        }
        Some(prompt) => {
            if !arguments.raw {
                tell(
                    "note",
                    "the file has no chat template, so the prompt is continued as with --raw",
                );
            }
            writer.answer(&tokenizer.encode_prompt(prompt)?)
        }
    };
    match outcome {
        Err(error) if !is_closed_pipe(&error) => Err(error),
        _ => Ok(String::new()),
    }
}

fn generate_options(arguments: &Generate) -> GenerateOptions {
    let options = arguments.stop.iter().fold(GenerateOptions::new(), GenerateOptions::stop);
    let options = arguments.max_tokens.into_iter().fold(options, GenerateOptions::max_tokens);
    let options = arguments.temperature.into_iter().fold(options, GenerateOptions::temperature);
    let options = arguments.top_k.into_iter().fold(options, GenerateOptions::top_k);
    let options = arguments.top_p.into_iter().fold(options, |options, p| options.top_p(p as f32));
    arguments.seed.into_iter().fold(options, GenerateOptions::seed)
}

/// Answers each line of standard input.
fn chat(writer: &mut Writer, tokenizer: &Tokenizer, mut messages: Vec<Message>) -> Result<()> {
    // Ctrl-C stops an answer. Between answers, it ends the process as usual.
    let is_idle = Arc::new(AtomicBool::new(true));
    flag::register_conditional_default(SIGINT, Arc::clone(&is_idle))
        .and_then(|_| flag::register(SIGINT, Arc::clone(&writer.is_interrupted)))
        .context("cannot watch for Ctrl-C")?;
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        tell("note", "Ctrl-C stops an answer, and Ctrl-D ends the chat");
    }
    while let Some(line) = read_turn(is_interactive)? {
        messages.push(Message::new("user", line));
        writer.is_interrupted.store(false, Ordering::SeqCst);
        is_idle.store(false, Ordering::SeqCst);
        let prompt = tokenizer.encode_chat(&messages).map_err(anyhow::Error::from);
        let answer = prompt.and_then(|prompt| writer.answer(&prompt));
        is_idle.store(true, Ordering::SeqCst);
        match answer {
            // A question that was withdrawn before its answer began is forgotten.
            Ok(answer) if answer.is_empty() && writer.is_interrupted.load(Ordering::SeqCst) => {
                drop(messages.pop())
            }
            Ok(answer) => messages.push(Message::new("assistant", answer)),
            Err(error) if is_interactive && !is_closed_pipe(&error) => {
                tell("error", &format!("{}; this turn is forgotten", describe(&error)));
                messages.pop();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The next line that is not blank.
fn read_turn(is_interactive: bool) -> Result<Option<String>> {
    let show = |text: &str| _ = is_interactive.then(|| io::stderr().write_all(text.as_bytes()));
    loop {
        show("> ");
        let mut line = String::new();
        if io::stdin().lock().read_line(&mut line).context("cannot read standard input")? == 0 {
            show("\n");
            return Ok(None);
        }
        let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if !line.trim().is_empty() {
            return Ok(Some(line.into()));
        }
    }
}

struct Writer {
    session: Session,
    options: GenerateOptions,
    is_interrupted: Arc<AtomicBool>,
}

impl Writer {
    /// Prints the answer as it comes, ends its line, and returns it.
    fn answer(&mut self, prompt: &[u32]) -> Result<String> {
        let mut generation = Generation::new(self.session.model(), prompt, &self.options)?;
        let mut answer = String::new();
        let outcome = self.stream(&mut generation, &mut answer);
        if !answer.ends_with('\n') && (outcome.is_ok() || !answer.is_empty()) {
            print("\n")?;
        }
        outcome.map(|()| answer)
    }

    fn stream(&mut self, generation: &mut Generation, answer: &mut String) -> Result<()> {
        let is_interrupted = || self.is_interrupted.load(Ordering::Relaxed);
        let options = RunOptions::new().stop_if(&is_interrupted);
        // The bar is for the prompt, and is erased before any text is printed.
        let bar = Progress::new()?;
        let report = |done, total| bar.report(done, total);
        let mut piece = generation.next(&mut self.session, options.progress(&report));
        drop(bar);
        loop {
            match piece {
                Ok(Some(text)) => {
                    print(&text)?;
                    *answer += &text;
                }
                Err(error) if error.kind() != demitasse::ErrorKind::Interrupted => {
                    return Err(error.into());
                }
                _ => return Ok(()),
            }
            piece = generation.next(&mut self.session, options);
        }
    }
}

/// A model can write anything, so a terminal gets no codes that it would obey.
fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let shown = if stdout.is_terminal() { &display::printable_prose(text) } else { text };
    stdout
        .write_all(shown.as_bytes())
        .and_then(|()| stdout.flush())
        .context("cannot print the answer")
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == ErrorKind::BrokenPipe)
}
