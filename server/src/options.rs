//! The request fields that chat and text completions share, and what they ask of the engine.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use rekindle_engine::{Request, Sampling, StopRules};
use rekindle_models::GenerationDefaults;
use serde::Deserialize;
use serde_json::{Number, Value};

use crate::body::Fields;
use crate::error::{ApiError, ApiResult};
use crate::limits;

/// Fields of OpenAI's or vLLM's that would change the answer and that we lack, each with the values that ask for nothing.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("allowed_token_ids", &[]),
    ("audio", &[]),
    ("bad_words", &["[]"]),
    ("best_of", &["1"]),
    ("chat_template", &[]),
    ("function_call", &["\"none\""]),
    ("functions", &["[]"]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("kv_transfer_params", &["{}"]),
    ("length_penalty", &["1", "1.0"]),
    ("logits_processors", &["[]"]),
    ("logprob_token_ids", &["[]"]),
    ("modalities", &["[\"text\"]"]),
    ("priority", &["0"]),
    ("prompt_embeds", &[]),
    ("repetition_detection", &[]),
    ("return_prompt_text", &["false"]),
    ("store", &["false"]),
    ("stream_interval", &["1"]),
    ("suffix", &["\"\""]),
    ("thinking_token_budget", &["-1"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    ("web_search_options", &[]),
];

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    n: Option<NonZeroUsize>,
    pub stream: bool,
    stream_options: Option<StreamOptions>,
    pub request_id: Option<String>,
    cache_salt: Option<String>,
    prompt_cache_key: Option<String>,
    user: Option<String>,

    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: BTreeMap<u32, f32>,
    seed: Option<Number>,

    pub max_tokens: Option<usize>,
    min_tokens: usize,
    ignore_eos: bool,
    stop: Option<Stop>,
    stop_token_ids: Vec<u32>,
    include_stop_str_in_output: bool,

    skip_special_tokens: Option<bool>,
    pub prompt_logprobs: Option<usize>,
    pub return_token_ids: bool,
    pub return_tokens_as_token_ids: bool,
    pub return_logits_digests: bool,
}

#[derive(Debug, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// Where a stream reports its usage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum UsageReports {
    Never,
    LastChunk,
    EveryChunk,
}

impl Options {
    /// Reads the fields, and checks what the engine does not.
    pub fn read(fields: &Fields<'_>) -> ApiResult<Self> {
        refuse_unsupported(fields)?;
        let mut options: Self = fields.read()?;
        let newer_name = fields.get::<NonZeroUsize>("max_completion_tokens")?;
        options.max_tokens = newer_name.map(usize::from).or(options.max_tokens);
        options.check_limits()?;
        if options.stream_options.is_some() && !options.stream {
            return Err(ApiError::invalid("stream_options", "needs `stream` to be true"));
        }
        if options.prompt_logprobs.is_some() && options.stream {
            return Err(ApiError::invalid("prompt_logprobs", "cannot be streamed; leave out `stream`"));
        }
        Ok(options)
    }

    fn check_limits(&self) -> ApiResult<()> {
        limits::CHOICES_PER_PROMPT.check("n", self.n())?;
        limits::STOP_STRINGS.check("stop", self.stop_strings().len())?;
        self.stop_strings().iter().try_for_each(|stop| limits::STOP_STRING.check("stop", stop.len()))?;
        limits::TOKEN_IDS.check("stop_token_ids", self.stop_token_ids.len())?;
        limits::TOKEN_IDS.check("logit_bias", self.logit_bias.len())?;
        limits::ALTERNATIVES.check("prompt_logprobs", self.prompt_logprobs.unwrap_or(0))?;
        limits::LABEL.check("cache_salt", self.cache_salt.as_ref().map_or(0, String::len))?;
        limits::LABEL.check("prompt_cache_key", self.prompt_cache_key.as_ref().map_or(0, String::len))?;
        limits::LABEL.check("user", self.user.as_ref().map_or(0, String::len))?;
        limits::LABEL.check("request_id", self.request_id.as_ref().map_or(0, String::len))
    }

    /// The number of choices for each prompt.
    pub fn n(&self) -> usize {
        self.n.map_or(1, usize::from)
    }

    pub fn usage_reports(&self) -> UsageReports {
        match self.stream_options {
            Some(StreamOptions { include_usage: Some(true), continuous_usage_stats: Some(true) }) => {
                UsageReports::EveryChunk
            }
            Some(StreamOptions { include_usage: Some(true), .. }) => UsageReports::LastChunk,
            _ => UsageReports::Never,
        }
    }

    /// A request that lacks only its prompt and what is particular to the route.
    pub fn request(&self, defaults: &GenerationDefaults) -> ApiResult<Request> {
        let mut request = Request::new(Vec::new());
        request.cache_salt = self.cache_salt.clone();
        request.workflow = self.prompt_cache_key.clone().or_else(|| self.user.clone());
        request.sampling = self.sampling(defaults)?;
        request.stop = self.stop_rules();
        request.report.prompt_logprobs = self.prompt_logprobs;
        request.report.logits_digests = self.return_logits_digests;
        request.report.skip_special_tokens = self.skip_special_tokens.unwrap_or(true);
        Ok(request)
    }

    /// Each value is the request's, else the model's, else OpenAI's default.
    fn sampling(&self, defaults: &GenerationDefaults) -> ApiResult<Sampling> {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temperature.or(defaults.temperature).unwrap_or(1.0);
        sampling.top_k = match self.top_k {
            None => defaults.top_k,
            Some(-1 | 0) => None,
            Some(k) => Some(k.try_into().map_err(|_| ApiError::invalid("top_k", "must be positive, or 0 for all"))?),
        };
        sampling.top_p = self.top_p.or(defaults.top_p).unwrap_or(1.0);
        sampling.min_p = self.min_p.or(defaults.min_p).unwrap_or(0.0);
        sampling.repetition_penalty = self.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0);
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.logit_bias = self.logit_bias.iter().map(|(&id, &bias)| (id, bias)).collect();
        sampling.seed = self.seed.as_ref().map(seed_bits).transpose()?;
        Ok(sampling)
    }

    fn stop_rules(&self) -> StopRules {
        let mut stop = StopRules::default();
        stop.max_tokens = self.max_tokens;
        stop.min_tokens = self.min_tokens;
        stop.ignore_eos = self.ignore_eos;
        stop.token_ids = self.stop_token_ids.clone();
        stop.strings = self.stop_strings().to_vec();
        stop.include_in_output = self.include_stop_str_in_output;
        stop
    }

    fn stop_strings(&self) -> &[String] {
        match &self.stop {
            None => &[],
            Some(Stop::One(stop)) => std::slice::from_ref(stop),
            Some(Stop::Many(stops)) => stops,
        }
    }
}

fn seed_bits(seed: &Number) -> ApiResult<u64> {
    let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
    bits.ok_or_else(|| ApiError::invalid("seed", "must be an integer of at most 64 bits"))
}

pub(crate) fn refuse_unsupported(fields: &Fields<'_>) -> ApiResult<()> {
    for (name, harmless) in UNSUPPORTED {
        if fields.get::<Value>(name)?.is_some_and(|value| !harmless.contains(&value.to_string().as_str())) {
            let advice = if name.starts_with("guided_") { "use `structured_outputs`" } else { "leave it out" };
            return Err(ApiError::invalid(name, format!("this server does not support it; {advice}")));
        }
    }
    Ok(())
}
