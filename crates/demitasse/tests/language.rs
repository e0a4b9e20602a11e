//! Text from a GGUF file, through the public interface.

#![cfg(feature = "text")]

use std::path::{Path, PathBuf};

use demitasse::{ErrorKind, GenerateOptions, Message, Options, Result};

const TOKENS: [&str; 4] = ["a", "b", "c", "</s>"];

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn numbers(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// A Llama whose layer does nothing, and whose head follows each token with the next.
fn write_model() -> PathBuf {
    let counts = ["block_count", "attention.head_count"].map(|key| (key, 1));
    let sizes = ["context_length", "embedding_length", "feed_forward_length"].map(|key| (key, 4));
    let count = |(key, value)| [text(&format!("llama.{key}")), numbers(&[4, value])].concat();
    let string = |(key, value)| [text(key), numbers(&[8]), text(value)].concat();
    let mut keys = Vec::from_iter(counts.into_iter().chain(sizes).map(count));
    let strings = [
        ("general.architecture", "llama"),
        ("tokenizer.ggml.model", "llama"),
        ("tokenizer.chat_template", "{{ messages[-1].content }}"),
    ];
    keys.extend(strings.map(string));
    for flag in ["add_bos_token", "add_space_prefix"] {
        keys.push([text(&format!("tokenizer.ggml.{flag}")), numbers(&[7]), vec![0]].concat());
    }
    let epsilon = numbers(&[6, 1e-5f32.to_bits()]);
    keys.push([text("llama.attention.layer_norm_rms_epsilon"), epsilon].concat());
    let tokens = TOKENS.map(text).concat();
    keys.push([text("tokenizer.ggml.tokens"), numbers(&[9, 8, 4, 0]), tokens].concat());
    keys.push([text("tokenizer.ggml.eos_token_id"), numbers(&[4, 3])].concat());

    let shifted = |by| Vec::from_iter((0..16).map(|at| f32::from((at % 4 + by) % 4 == at / 4)));
    let mut tensors = vec![("token_embd".to_owned(), shifted(0)), ("output".into(), shifted(1))];
    let norms = ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"];
    tensors.extend(norms.map(|name| (name.into(), vec![1.0; 4])));
    let layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    tensors.extend(layers.map(|name| (format!("blk.0.{name}"), vec![0.0; 16])));

    let head = numbers(&[3, tensors.len() as u32, 0, keys.len() as u32, 0]);
    let (mut file, mut data) = ([b"GGUF".to_vec(), head, keys.concat()].concat(), Vec::new());
    for (name, values) in tensors {
        let shape = numbers(if values.len() == 4 { &[1, 4, 0] } else { &[2, 4, 0, 4, 0] });
        let place = numbers(&[0, data.len() as u32, 0]);
        file.extend([text(&format!("{name}.weight")), shape, place].concat());
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        data.resize(data.len().next_multiple_of(32), 0);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("alphabet.gguf");
    std::fs::write(&path, [file, data].concat()).unwrap();
    path
}

#[test]
fn a_session_generates_until_the_end_token_or_an_error() -> Result<()> {
    let model = Options::new().load_language_model(write_model())?;
    let (mut session, greedy) = (model.session(), GenerateOptions::new().temperature(0.0));
    let prompt = model.tokenizer()?.encode_chat(&[Message::new("user", "ca")])?;
    assert_eq!(session.generate(&prompt, &greedy)?.collect::<Result<String>>()?, "bc");
    assert_eq!(session.tokens(), [2, 0, 1, 2]);

    let mut pieces = session.generate(&[0; 4], &greedy)?;
    assert_eq!(pieces.next().transpose()?.as_deref(), Some("b"));
    assert_eq!(pieces.next().unwrap().unwrap_err().kind(), ErrorKind::Value);
    assert!(pieces.next().is_none());
    Ok(())
}
