//! The commands and their flags. The doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PathBufValueParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use demitasse::{Compressor, Model, Options};

use crate::budget::parse_size;
use crate::files::OutputFile;

/// Runs compressed and sparse neural networks on the CPU.
#[derive(Parser)]
#[command(name = "demitasse", version)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How many threads to use [default: one for each CPU]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Refuse a model, or inputs, that need more than this, as in 512M or 4G [default: half of the machine's]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    pub max_memory: Option<usize>,
}

impl Arguments {
    pub(crate) fn read(words: &[OsString]) -> Result<Self, clap::Error> {
        Self::try_parse_from(words).or_else(|error| {
            if error.kind() != ErrorKind::MissingRequiredArgument {
                return Err(error);
            }
            // In `run --input FILE MODEL`, the flag has taken the model for a second file.
            let one_file = |flag: Arg| {
                if flag.get_num_args().is_some_and(|count| count.max_values() > 1) {
                    flag.num_args(1)
                } else {
                    flag
                }
            };
            let grammar = Self::command().mut_subcommands(|command| command.mut_args(one_file));
            let matches = grammar.try_get_matches_from(words);
            Self::from_arg_matches(&matches.map_err(|_| with_order_tip(error, words))?)
        })
    }
}

fn parse_activations(text: &str) -> Result<u32, &'static str> {
    if text == "8" { Ok(8) } else { Err("activations can be rounded only to 8 bits") }
}

/// A flag that takes many files takes a model that follows them too.
fn with_order_tip(mut error: clap::Error, words: &[OsString]) -> clap::Error {
    let lacks_model = matches!(
        error.get(ContextKind::InvalidArg),
        Some(ContextValue::Strings(missing)) if missing.iter().any(|name| name == "<MODEL>")
    );
    let is_given = |flag: &&str| words.iter().any(|word| word == flag);
    if lacks_model && let Some(flag) = ["--input", "--calibrate"].into_iter().find(is_given) {
        let tip = format!("put MODEL before {flag}");
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a model, and print or save its outputs
    Run(Run),
    /// Answer a prompt with a GGUF language model, or chat with it
    Generate(Generate),
    /// Show a model's inputs and outputs, and each step's kernel or why it runs in float
    Inspect(Inspect),
    /// Measure a model's latency, in total and by step, or a language model's tokens a second
    Bench(Bench),
    /// Compare the optimized plan with plain float execution, layer by layer
    Verify(Verify),
    /// Measure a classifier's top-1 and top-5 accuracy, or a language model's perplexity
    Eval(Eval),
    /// Write a smaller copy of an ONNX or QONNX model, with codebooks for weights
    Compress(Compress),
}

impl Command {
    pub(crate) fn timeout(&self) -> Option<Duration> {
        match self {
            Self::Run(Run { model, .. })
            | Self::Inspect(Inspect { model, .. })
            | Self::Bench(Bench { model, .. })
            | Self::Eval(Eval { model, .. })
            | Self::Verify(Verify { model, .. }) => model.timeout,
            Self::Generate(generate) => generate.timeout,
            Self::Compress(_) => None,
        }
    }
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: InputFiles,
    /// Save the outputs as .npz or .safetensors, or a single one as .npy or .png, in place of printing them
    #[arg(long, value_name = "FILE", value_parser = PathBufValueParser::new().try_map(OutputFile::new))]
    pub output: Option<OutputFile>,
    /// Give the value with this name in the graph, in place of the model's outputs; may be repeated
    #[arg(long, value_name = "NAME")]
    pub fetch: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Generate {
    /// A GGUF file, or the first of its parts
    pub model: PathBuf,
    /// What to ask [default: chat, with a line of standard input for each turn]
    pub prompt: Option<String>,
    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Continue PROMPT, or else all of standard input, without the chat template
    #[arg(long, conflicts_with = "system")]
    pub raw: bool,
    /// End an answer after so many tokens [default: when the model ends it]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub max_tokens: Option<usize>,
    /// End an answer just before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,
    /// 0 always takes the likeliest token, and more is more random [default: the file's, or 0.8]
    #[arg(long, value_name = "T", allow_negative_numbers = true, value_parser = not_negative)]
    pub temperature: Option<f32>,
    /// Choose among so many of the likeliest tokens; 0 means all [default: the file's, or 40]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    pub top_k: Option<usize>,
    /// Choose among the fewest tokens that have this probability together [default: the file's, or 0.95]
    #[arg(long, value_name = "P", allow_negative_numbers = true, value_parser = fraction)]
    pub top_p: Option<f64>,
    /// Make the answers repeatable [default: a new seed each time]
    #[arg(long, value_name = "S", allow_negative_numbers = true)]
    pub seed: Option<u64>,
    /// The most tokens in the conversation, with its answers [default: the file's]
    #[arg(long, value_name = "N")]
    pub context: Option<NonZeroUsize>,
    /// Fail if the whole command takes longer than this
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true, value_parser = seconds)]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Inspect {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: InputFiles,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub(crate) struct Bench {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: InputFiles,
    /// How many runs to time [default: as many as fit in a second, and at least 5; for a language model, 3]
    #[arg(long, value_name = "N")]
    pub runs: Option<NonZeroUsize>,
    /// For a language model, the tokens in the prompt [default: 128]
    #[arg(long, value_name = "N")]
    pub prompt_tokens: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
#[command(mut_arg("files", |flag| flag.required(true)))]
pub(crate) struct Eval {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: InputFiles,
    /// Each sample's class, as an array, or as text or CSV that may name its file; for a folder of class folders, their names in the model's order
    #[arg(long, value_name = "[NAME=]FILE")]
    pub labels: Option<OsString>,
    /// Show this other model's result too
    #[arg(long, value_name = "OTHER")]
    pub against: Option<PathBuf>,
    /// The value in the graph that holds the scores [default: the first output]
    #[arg(long, value_name = "NAME")]
    pub fetch: Option<String>,
    /// For a language model, the tokens in each window of the text that --input names [default: 2048]
    #[arg(long, value_name = "N")]
    pub context: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Eval {
    pub(crate) fn model_path(&self) -> &Path {
        &self.model.path
    }

    pub(crate) fn shared_input(&self) -> Option<&String> {
        self.model.shared.first()
    }
}

#[derive(Args)]
pub(crate) struct Verify {
    #[command(flatten)]
    pub model: ModelFile,
    #[command(flatten)]
    pub inputs: InputFiles,
    /// Compare the outputs with those of this other model instead
    #[arg(long, value_name = "OTHER")]
    pub against: Option<PathBuf>,
    /// Fail if an output is less like the other model's than this, from 0 to 1; 0 accepts anything
    #[arg(long, value_name = "COSINE", requires = "against", default_value_t = Compressor::MIN_COSINE, allow_negative_numbers = true, value_parser = fraction)]
    pub min_cosine: f64,
}

#[derive(Args)]
pub(crate) struct Compress {
    /// An ONNX or QONNX file
    pub model: PathBuf,
    /// The ONNX file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Give each sample of --calibrate its own row of this input; may be repeated
    #[arg(long, value_name = "NAME")]
    pub per_sample: Vec<String>,
    /// Give each sample of --calibrate the whole of this input; may be repeated
    #[arg(long, value_name = "NAME")]
    pub shared: Vec<String>,
    /// The width of the codes, from 1 to 16 [default: pack only what loses nothing]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=16))]
    pub bits: Option<u32>,
    /// Let the layers round their inputs, so that they run on integer kernels: convolutions to this width,
    /// from 2 to 8, and dense layers to 8. Below 8, it needs --calibrate
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..=8))]
    pub activations: Option<u32>,
    /// Fail, and write nothing, if an output's cosine with the original's is below this; 0 accepts anything
    #[arg(long, value_name = "COSINE", default_value_t = Compressor::MIN_COSINE, allow_negative_numbers = true, value_parser = fraction)]
    pub min_cosine: f64,
    #[command(flatten)]
    pub globbed: Globbed,
    /// Sample inputs, as for `run --input`, which make the result more faithful; may be repeated
    #[arg(long, value_name = "[NAME=]FILE", num_args = 1.., requires = "bits")]
    pub calibrate: Vec<OsString>,
    #[command(flatten)]
    pub normalization: Normalization,
}

#[derive(Args)]
pub(crate) struct ModelFile {
    /// An ONNX or QONNX file, or a Caffe2 net in binary or text form; for inspect, bench and eval, also GGUF
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// The Caffe2 net that fills the weights of MODEL
    #[arg(long, value_name = "INIT_NET")]
    init: Option<PathBuf>,
    /// Let layers with quantized weights round their inputs to 8 bits: faster, and nearly the same
    #[arg(long, value_name = "8", value_parser = parse_activations)]
    activations: Option<u32>,
    /// In a batch for a model of one sample, give each its own row of this input; may be repeated
    #[arg(long, value_name = "NAME")]
    per_sample: Vec<String>,
    /// In a batch for a model of one sample, give each the whole of this input; may be repeated
    #[arg(long, value_name = "NAME")]
    shared: Vec<String>,
    /// Fail if the whole command, up to writing its results, takes longer than this
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true, value_parser = seconds)]
    timeout: Option<Duration>,
}

impl ModelFile {
    pub(crate) fn load(&self, options: Options) -> demitasse::Result<Model> {
        self.load_with(self.with_rounding(options))
    }

    /// A flag that is given, and that only an ONNX model or a Caffe2 net can use.
    pub(crate) fn graph_flag(&self) -> Option<&'static str> {
        first_given([
            ("--init", self.init.is_some()),
            ("--per-sample", !self.per_sample.is_empty()),
            ("--shared", !self.shared.is_empty()),
        ])
    }

    /// The model's own file, and its init net.
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.path).chain(&self.init)
    }

    /// Loads the model of `--against`, to run as this one does.
    pub(crate) fn load_other(&self, path: &Path, options: Options) -> demitasse::Result<Model> {
        self.with_pairings(self.with_rounding(options)).load(path)
    }

    fn with_rounding(&self, options: Options) -> Options {
        self.activations.into_iter().fold(options, Options::activations)
    }

    pub(crate) fn load_with(&self, options: Options) -> demitasse::Result<Model> {
        self.init.iter().fold(self.with_pairings(options), Options::init).load(&self.path)
    }

    fn with_pairings(&self, options: Options) -> Options {
        self.shared
            .iter()
            .fold(self.per_sample.iter().fold(options, Options::per_sample), Options::shared)
    }
}

#[derive(Args)]
pub(crate) struct InputFiles {
    #[command(flatten)]
    pub globbed: Globbed,
    /// Arrays (.npy, .npz, .safetensors, .pb), images, or a folder of them; several for one input form a batch
    #[arg(long = "input", value_name = "[NAME=]FILE", num_args = 1..)]
    pub files: Vec<OsString>,
    #[command(flatten)]
    pub normalization: Normalization,
}

/// For each value of `--input` or `--calibrate`, whether it shares its flag with others, as a glob's
/// do. This must be a field before the flag's own, which takes the values away.
#[derive(Clone)]
pub(crate) struct Globbed(pub Vec<bool>);

impl FromArgMatches for Globbed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let uses = |id| matches.try_get_raw_occurrences(id).ok().flatten();
        let counts =
            ["files", "calibrate"].into_iter().filter_map(uses).flatten().map(Iterator::count);
        Ok(Self(counts.flat_map(|count| vec![count > 1; count]).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Args for Globbed {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}

#[derive(Args, Clone)]
pub(crate) struct Normalization {
    /// Scale an image's shorter side to this, then crop its centre to the model's size [default: stretch it]
    #[arg(long, value_name = "PIXELS")]
    pub resize: Option<NonZeroUsize>,
    /// Crop a square of this side from an image's centre, for a model that leaves the size open
    #[arg(long, value_name = "PIXELS")]
    pub crop: Option<NonZeroUsize>,
    /// Subtract this from an image's 0..1 pixels: one value, or one for each channel, as in 0.5,0.4,0.3
    #[arg(long, value_name = "VALUES", value_delimiter = ',', allow_hyphen_values = true, value_parser = finite)]
    pub mean: Vec<f32>,
    /// Then divide the pixels by this: one value, or one for each channel
    #[arg(long, value_name = "VALUES", value_delimiter = ',', allow_hyphen_values = true, value_parser = divisor)]
    pub std: Vec<f32>,
    /// What shows through an image's transparent pixels, for a model without alpha [default: refuse them]
    #[arg(long, value_name = "COLOUR")]
    pub background: Option<Background>,
    /// Leave out the images that cannot be read, and name them [default: name them, and fail]
    #[arg(long)]
    pub skip_unreadable: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Background {
    White,
    Black,
    // Alpha is dropped, as by Pillow's `convert("RGB")`.
    None,
}

impl InputFiles {
    pub(crate) fn normalizes(&self) -> bool {
        !(self.normalization.mean.is_empty() && self.normalization.std.is_empty())
    }

    /// A flag that is given, and that is about images.
    pub(crate) fn image_flag(&self) -> Option<&'static str> {
        let Normalization { resize, crop, mean, std, background, skip_unreadable } =
            &self.normalization;
        first_given([
            ("--resize", resize.is_some()),
            ("--crop", crop.is_some()),
            ("--mean", !mean.is_empty()),
            ("--std", !std.is_empty()),
            ("--background", background.is_some()),
            ("--skip-unreadable", *skip_unreadable),
        ])
    }

    pub(crate) fn crops(&self) -> bool {
        self.normalization.resize.or(self.normalization.crop).is_some()
    }
}

pub(crate) fn first_given<const N: usize>(
    flags: [(&'static str, bool); N],
) -> Option<&'static str> {
    flags.into_iter().find(|(_, is_given)| *is_given).map(|(name, _)| name)
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let value = text.trim().parse().ok().filter(|&value: &f64| value > 0.0);
    let value = value.ok_or("it must be a positive number of seconds")?;
    Ok(Duration::try_from_secs_f64(value).unwrap_or(Duration::MAX))
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let value = text.trim().parse().ok().filter(|value| (0.0..=1.0).contains(value));
    value.ok_or("it must be a number from 0 to 1")
}

fn finite(text: &str) -> Result<f32, &'static str> {
    let value = text.trim().parse().ok().filter(|value: &f32| value.is_finite());
    value.ok_or("it must be a finite number")
}

fn not_negative(text: &str) -> Result<f32, &'static str> {
    Some(finite(text)?).filter(|&value| value >= 0.0).ok_or("it must not be negative")
}

fn divisor(text: &str) -> Result<f32, &'static str> {
    Some(finite(text)?).filter(|&value| value != 0.0).ok_or("it must not be zero")
}
