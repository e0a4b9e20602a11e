//! Text for language models: the file's tokenizer and chat template, sampling, and generation.

mod bounds;
mod chat;
mod generation;
mod jinja;
mod json;
mod sampler;
mod stream;
mod tokenizer;
mod vocabulary;
mod words;

pub use self::chat::Message;
pub use self::generation::{Finish, GenerateOptions, Generation};
pub use self::tokenizer::Tokenizer;
