default: xml
models:
  xml:
    source: ./model
    aliases: ["claude-*"]
  json:
    source: ./model
    preserve_thinking: true
    cache_reasoning_output: true
    replay_reasoning: true
    prefill_ahead: true
    thinking_budget: 100
    chat_template: inline
    chat_template_kwargs: {unused: 1}
    sampling:
      temperature: 1
      top_p: 1
      top_k: 0
      min_p: 0
      presence_penalty: 0
      frequency_penalty: 0
      repetition_penalty: 1
