//! Writes the smallest model that llama.cpp will split over two GPUs, in the GGUF format.

const LAYERS: u32 = 4;
const WIDTH: u32 = 256;
const HIDDEN: u32 = 512;
const VOCABULARY: u32 = 512;
const ALIGNMENT: usize = 32;

enum Value {
    Count(u32),
    Real(f32),
    Text(&'static str),
}

/// A llama whose weights are all zero: the null GPU computes nothing anyway.
pub fn tiny_llama() -> Vec<u8> {
    let settings = [
        ("general.architecture", Value::Text("llama")),
        ("llama.block_count", Value::Count(LAYERS)),
        ("llama.context_length", Value::Count(65_536)),
        ("llama.embedding_length", Value::Count(WIDTH)),
        ("llama.feed_forward_length", Value::Count(HIDDEN)),
        ("llama.attention.head_count", Value::Count(4)),
        ("llama.attention.layer_norm_rms_epsilon", Value::Real(1e-5)),
        ("llama.vocab_size", Value::Count(VOCABULARY)),
        ("tokenizer.ggml.model", Value::Text("none")),
    ];
    let tensors = tensors();

    let mut file = Writer(b"GGUF".into());
    file.word(3).size(tensors.len()).size(settings.len());
    for (key, value) in settings {
        file.text(key);
        match value {
            Value::Count(count) => file.word(4).word(count),
            Value::Real(real) => file.word(6).word(real.to_bits()),
            Value::Text(text) => file.word(8).text(text),
        };
    }
    let mut weights = 0;
    for (name, shape) in tensors {
        // Vectors hold floats (type 0), and matrices half floats (type 1).
        let (rank, kind, bytes) = if shape.len() == 1 {
            (1, 0, 4)
        } else {
            (2, 1, 2)
        };
        file.text(&format!("{name}.weight")).word(rank);
        for &length in shape {
            file.size(length as usize);
        }
        file.word(kind).size(weights);
        weights += bytes * shape.iter().product::<u32>() as usize;
    }
    let mut bytes = file.0;
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT) + weights, 0);
    bytes
}

fn tensors() -> Vec<(String, &'static [u32])> {
    let per_layer: [(_, &[_]); 9] = [
        ("attn_norm", &[WIDTH]),
        ("attn_q", &[WIDTH, WIDTH]),
        ("attn_k", &[WIDTH, WIDTH]),
        ("attn_v", &[WIDTH, WIDTH]),
        ("attn_output", &[WIDTH, WIDTH]),
        ("ffn_norm", &[WIDTH]),
        ("ffn_gate", &[WIDTH, HIDDEN]),
        ("ffn_up", &[WIDTH, HIDDEN]),
        ("ffn_down", &[HIDDEN, WIDTH]),
    ];
    let mut all: Vec<(_, &[_])> = vec![
        ("token_embd".into(), &[WIDTH, VOCABULARY]),
        ("output_norm".into(), &[WIDTH]),
        ("output".into(), &[WIDTH, VOCABULARY]),
    ];
    for layer in 0..LAYERS {
        all.extend(per_layer.map(|(name, shape)| (format!("blk.{layer}.{name}"), shape)));
    }
    all
}

struct Writer(Vec<u8>);

impl Writer {
    fn word(&mut self, word: u32) -> &mut Self {
        self.0.extend(word.to_le_bytes());
        self
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.0.extend((size as u64).to_le_bytes());
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.size(text.len()).0.extend(text.bytes());
        self
    }
}
