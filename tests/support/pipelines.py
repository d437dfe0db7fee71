"""A tiny FLUX pipeline, with random weights."""

import diffusers
import tokenizers
import torch
import transformers

from diffusers_survey import tiny


def _tokenizer():
    words = {word: n for n, word in enumerate(["<pad>", "<unk>", "a", "red", "blue", "cat"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", model_max_length=8
    )


def write_pipeline(folder, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(
        **sizes, vocab_size=8, num_hidden_layers=1, bos_token_id=0, eos_token_id=2
    )
    t5 = transformers.T5Config(
        vocab_size=8, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2
    )
    parts = {
        "text_encoder": transformers.CLIPTextModel(clip),
        "text_encoder_2": transformers.T5EncoderModel(t5),
        "transformer": tiny.model_of(diffusers.FluxTransformer2DModel),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(8,), latent_channels=1, norm_num_groups=2, shift_factor=0.0
        ),
    }
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        **{name: part.bfloat16() for name, part in parts.items()},
    ).save_pretrained(folder, **options)
    return folder


def generate(folder, prompt="a red cat", **options):
    """The loaded pipeline, and a picture from it."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    pipeline.set_progress_bar_config(disable=True)
    picture = pipeline(
        prompt,
        height=8,
        width=8,
        num_inference_steps=2,
        max_sequence_length=8,
        latents=torch.randn(1, 16, 4, generator=torch.Generator().manual_seed(0)),
        output_type="pt",
    ).images
    return pipeline, picture.float()
