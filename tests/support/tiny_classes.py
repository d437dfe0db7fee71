"""The classes of transformers that `tiny` can shrink.

There is one task class for each model type whose unquantized tiny model saves, reloads and runs.
Whether fp8kit copes with a class has no bearing on its being here.
"""

# Dense, mixtures of experts, state-space, multimodal, encoder-decoders, encoders, vision and audio.
SPREAD = """
    LlamaForCausalLM Phi3ForCausalLM FalconForCausalLM GPTNeoXForCausalLM MixtralForCausalLM
    Qwen3MoeForCausalLM DeepseekV3ForCausalLM DeepseekV4ForCausalLM GraniteMoeForCausalLM
    GptOssForCausalLM Llama4ForCausalLM Qwen3NextForCausalLM NemotronHForCausalLM
    MambaForCausalLM JambaForCausalLM RwkvForCausalLM HYV4ForCausalLM
    Gemma4ForConditionalGeneration Llama4ForConditionalGeneration Gemma3ForConditionalGeneration
    LlavaForConditionalGeneration Mistral3ForConditionalGeneration
    Qwen2_5_VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration
    VoxtralForConditionalGeneration T5ForConditionalGeneration BartForConditionalGeneration
    WhisperForConditionalGeneration SwitchTransformersForConditionalGeneration GPT2LMHeadModel
    CTRLLMHeadModel BertForMaskedLM ModernBertForMaskedLM DebertaV2ForMaskedLM
    NomicBertForMaskedLM ViTForImageClassification Dinov2ForImageClassification
    CLIPForImageClassification Wav2Vec2ForCTC ASTForAudioClassification
""".split()  # noqa: SIM905 (a list would take a line for each name)

_OTHERS = """
    AXK1ForCausalLM AXK2ForCausalLM AfmoeForCausalLM AlbertForMaskedLM AltCLIPModel
    Apertus1p5TextForCausalLM ApertusForCausalLM ArceeForCausalLM AriaForConditionalGeneration
    AriaTextForCausalLM AudioFlamingo3ForConditionalGeneration AyaVisionForConditionalGeneration
    BailingHybridForCausalLM BambaForCausalLM BeamForCausalLM BeitForImageClassification
    BertGenerationDecoder BigBirdForMaskedLM BigBirdPegasusForConditionalGeneration
    BioGptForCausalLM BitForImageClassification BitNetForCausalLM
    BlenderbotForConditionalGeneration BlenderbotSmallForConditionalGeneration
    BlipForConditionalGeneration BloomForCausalLM CLIPSegModel CamembertForMaskedLM
    CanaryForConditionalGeneration CanineForSequenceClassification ChineseCLIPModel
    CodeGenForCausalLM Cohere2ForCausalLM Cohere2MoeForCausalLM
    Cohere2VisionForConditionalGeneration CohereAsrForConditionalGeneration CohereForCausalLM
    ConvBertForMaskedLM ConvNextForImageClassification ConvNextV2ForImageClassification
    Cosmos3EdgeForConditionalGeneration Cosmos3OmniForConditionalGeneration CpmAntForCausalLM
    CwmForCausalLM Data2VecAudioForCTC Data2VecTextForMaskedLM
    Data2VecVisionForImageClassification DbrxForCausalLM DebertaForMaskedLM
    DeepseekV2ForCausalLM DeepseekV32ForCausalLM DeepseekVLForConditionalGeneration
    DeepseekVLHybridForConditionalGeneration DeiTForImageClassification DiffLlamaForCausalLM
    Dinov2WithRegistersForImageClassification DistilBertForMaskedLM DogeForCausalLM
    Dots1ForCausalLM ElectraForMaskedLM EncoderDecoderModel ErgoForCausalLM Ernie4_5ForCausalLM
    Ernie4_5_MoeForCausalLM Ernie4_5_VLMoeForConditionalGeneration ErnieForMaskedLM
    EsmForMaskedLM EsmcForMaskedLM EuroBertForMaskedLM EvollaForProteinText2Text
    Exaone4ForCausalLM Exaone4_5_ForConditionalGeneration ExaoneMoeForCausalLM
    FSMTForConditionalGeneration FalconH1ForCausalLM FalconMambaForCausalLM
    FlaubertWithLMHeadModel FlexOlmoForCausalLM FlintForCausalLM FunnelForMaskedLM
    FuyuForCausalLM GPTBigCodeForCausalLM GPTJForCausalLM GPTNeoForCausalLM
    GPTNeoXJapaneseForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM Gemma3nForCausalLM
    Gemma4ForCausalLM Gemma4UnifiedForCausalLM Gemma4UnifiedForConditionalGeneration
    GemmaForCausalLM GitForCausalLM Glm46VForConditionalGeneration Glm4ForCausalLM
    Glm4MoeForCausalLM Glm4MoeLiteForCausalLM Glm4vForConditionalGeneration
    Glm4vMoeForConditionalGeneration Glm5NextForConditionalGeneration
    GlmAsrForConditionalGeneration GlmForCausalLM GlmMoeDsaForCausalLM
    GlmOcrForConditionalGeneration GotOcr2ForConditionalGeneration
    GraniteDoclingForConditionalGeneration GraniteForCausalLM GraniteMoeHybridForCausalLM
    GraniteMoeSWAForCausalLM GraniteMoeSharedForCausalLM GraniteSWAForCausalLM
    GraniteSpeechForConditionalGeneration GraniteSpeechPlusForConditionalGeneration
    GteForMaskedLM HYV3ForCausalLM HYV4VLForConditionalGeneration HeliumForCausalLM
    HrmTextForCausalLM HubertForCTC HunYuanDenseV1ForCausalLM HunYuanMoEV1ForCausalLM
    HyperCLOVAXForCausalLM HyperCLOVAXVisionV2ForConditionalGeneration IBertForMaskedLM
    IJepaForImageClassification Idefics2ForConditionalGeneration
    Idefics3ForConditionalGeneration ImageGPTForImageClassification Inkling2ForCausalLM
    Inkling2ForConditionalGeneration Inkling2LoopForCausalLM
    Inkling2LoopForConditionalGeneration InklingForCausalLM InternVLForConditionalGeneration
    Jais2ForCausalLM JetMoeForCausalLM JinaEmbeddingsV3ForMaskedLM KimiLinearForCausalLM
    Kimi_K25ForConditionalGeneration Kolibri1ForCausalLM Kosmos2_5ForConditionalGeneration
    LEDForConditionalGeneration LagunaForCausalLM LaraMiniForCausalLM LasrForCTC
    LayoutLMForMaskedLM LevitForImageClassification Lfm2ForCausalLM Lfm2MoeForCausalLM
    Lfm2VlForConditionalGeneration Lfm3ForCausalLM Lfm3VlForConditionalGeneration
    LightOnOcrForConditionalGeneration LlavaNextForConditionalGeneration
    LlavaNextVideoForConditionalGeneration LlavaOnevision15ForConditionalGeneration
    LlavaOnevisionForConditionalGeneration LongT5ForConditionalGeneration
    LongcatFlashForCausalLM LongformerForMaskedLM LukeForMaskedLM M2M100ForConditionalGeneration
    MBartForConditionalGeneration MPNetForMaskedLM MT5ForConditionalGeneration Mamba2ForCausalLM
    MarianMTModel MegatronBertForMaskedLM MellumForCausalLM MetaClip2ForImageClassification
    MiMoV2FlashForCausalLM MiniCPM3ForCausalLM MiniCPM5MoeForCausalLM
    MiniCPMOcrForConditionalGeneration MiniCPMV4_6ForConditionalGeneration
    MiniCPMV4_7ForConditionalGeneration MiniMaxForCausalLM MiniMaxM2ForCausalLM
    MiniMaxM3SparseForConditionalGeneration MiniMaxM3VLForCausalLM Ministral3ForCausalLM
    MinistralForCausalLM Mistral4ForCausalLM MistralForCausalLM MllamaForConditionalGeneration
    MobileBertForMaskedLM MobileNetV1ForImageClassification MobileNetV2ForImageClassification
    MobileViTForImageClassification MobileViTV2ForImageClassification
    ModernBertDecoderForCausalLM ModernVBertForMaskedLM Molmo2ForConditionalGeneration
    Molmo3ForConditionalGeneration MoonshineForConditionalGeneration MoshiForCausalLM
    MossTranscribeDiarizeForConditionalGeneration MptForCausalLM
    MuseGlimmerForConditionalGeneration MuseSparkForConditionalGeneration
    MusicFlamingoForConditionalGeneration MvpForConditionalGeneration NanoChatForCausalLM
    NemotronForCausalLM NemotronH_Omni_Reasoning_V3 NeoMMEForMaskedLM
    NllbMoeForConditionalGeneration NystromformerForMaskedLM OPTForCausalLM Olmo2ForCausalLM
    Olmo3ForCausalLM OlmoForCausalLM OlmoHybridForCausalLM OlmoeForCausalLM
    OmniASRForConditionalGeneration OpenAIGPTLMHeadModel Ovis2ForConditionalGeneration
    Ovis2_5ForConditionalGeneration PLBartForConditionalGeneration PPLCNetForImageClassification
    PaddleOCRVLForConditionalGeneration PaliGemmaForConditionalGeneration ParakeetForCTC
    PegasusForConditionalGeneration PegasusXForConditionalGeneration PersimmonForCausalLM
    Phi4MultimodalForCausalLM PhiForCausalLM PhimoeForCausalLM PoolFormerForImageClassification
    Pop2PianoForConditionalGeneration ProphetNetForConditionalGeneration
    PvtForImageClassification PvtV2ForImageClassification QianfanOCRForConditionalGeneration
    Qwen2AudioForConditionalGeneration Qwen2ForCausalLM Qwen2MoeForCausalLM
    Qwen2VLForConditionalGeneration Qwen2_5OmniThinkerForConditionalGeneration
    Qwen3ASRForConditionalGeneration Qwen3ForCausalLM
    Qwen3OmniMoeThinkerForConditionalGeneration Qwen3VLForConditionalGeneration
    Qwen3_5ForCausalLM Qwen3_5ForConditionalGeneration Qwen3_5MoeForCausalLM
    Qwen3_5MoeForConditionalGeneration Qwen4ForCausalLM Qwen4ForConditionalGeneration
    Qwen4MoeForCausalLM Qwen4MoeForConditionalGeneration RecurrentGemmaForCausalLM
    RegNetForImageClassification RemBertForMaskedLM ResNetForImageClassification
    RoCBertForMaskedLM RoFormerForMaskedLM RobertaForMaskedLM RobertaPreLayerNormForMaskedLM
    SEWDForCTC SEWForCTC SeamlessM4TForTextToText SeamlessM4Tv2ForTextToText SeedOssForCausalLM
    SegformerForImageClassification SiglipForImageClassification SmolLM3ForCausalLM
    SmolVLMForConditionalGeneration SolarOpenForCausalLM Speech2TextForConditionalGeneration
    SqueezeBertForMaskedLM StableLmForCausalLM Starcoder2ForCausalLM
    Step3p7ForConditionalGeneration SwiftFormerForImageClassification SwinForImageClassification
    Swinv2ForImageClassification T5Gemma2ForConditionalGeneration
    T5GemmaForConditionalGeneration TapasForMaskedLM TextNetForImageClassification Tipsv2Model
    TrOCRForCausalLM UMT5ForConditionalGeneration UltraVBertForMaskedLM UltrabertForMaskedLM
    UniSpeechForCTC UniSpeechSatForCTC UnlimitedOcrForConditionalGeneration
    VaultGemmaForCausalLM ViTMSNForImageClassification VideoLlama3ForConditionalGeneration
    VideoLlavaForConditionalGeneration VipLlavaForConditionalGeneration Wav2Vec2BertForCTC
    Wav2Vec2ConformerForCTC WavLMForCTC XGLMForCausalLM XLMRobertaForMaskedLM
    XLMRobertaXLForMaskedLM XLMWithLMHeadModel YosoForMaskedLM YoutuForCausalLM
    Zamba2ForCausalLM xLSTMForCausalLM
""".split()  # noqa: SIM905 (a list would take a line for each name)

CLASSES = sorted(SPREAD + _OTHERS)

# Its `generate` wants audio, where its `forward` takes tokens.
CANNOT_GENERATE = {"Pop2PianoForConditionalGeneration"}

_HEAD = {"head_dim": 128}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
_SWIN = {"embed_dim": 128, "depths": [1, 1], "num_heads": [2, 2], "image_size": 56}
_GLM_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}

# Settings that the rules of `tiny` do not arrive at. Those of a part are under the part's name.
OVERRIDES = {
    "BambaForCausalLM": {"attn_layer_indices": [1]},
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "DeepseekV2ForCausalLM": {"num_experts_per_tok": 2},
    "Dots1ForCausalLM": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "EsmForMaskedLM": {"vocab_size": 384, "pad_token_id": 1, "mask_token_id": 2},
    "FalconH1ForCausalLM": {"mamba_d_ssm": 512},
    "Kolibri1ForCausalLM": {"num_experts_per_tok": 4},  # all, or rounding noise reroutes a token
    "Gemma3nForCausalLM": {"num_kv_shared_layers": 0},
    "Gemma4ForCausalLM": _GEMMA4_EXPERTS,
    "Gemma4ForConditionalGeneration": {"text_config": _GEMMA4_EXPERTS},
    "Glm4vForConditionalGeneration": {"text_config": {"rope_parameters": _GLM_ROPE}},
    "Glm46VForConditionalGeneration": {"text_config": {"rope_parameters": _GLM_ROPE}},
    "GlmOcrForConditionalGeneration": {"text_config": {"rope_parameters": _GLM_ROPE}},
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]]},
    "GraniteMoeHybridForCausalLM": {"layer_types": ["mamba", "attention"]},
    "HrmTextForCausalLM": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1},
    "HunYuanDenseV1ForCausalLM": _HEAD,
    "HunYuanMoEV1ForCausalLM": _HEAD,
    "JambaForCausalLM": {"attn_layer_offset": 1},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "Mamba2ForCausalLM": {"num_heads": 4},
    "MinistralForCausalLM": _HEAD,
    "MiMoV2FlashForCausalLM": {"num_key_value_heads": 1},
    "MllamaForConditionalGeneration": {"vision_config": {"image_size": 28}},
    "MobileViTForImageClassification": {"initializer_range": 0.1},  # or its outputs vanish
    "Molmo2ForConditionalGeneration": {"adapter_config": {"vision_feature_layer": [0]}},
    "Molmo3ForConditionalGeneration": {"adapter_config": {"vision_feature_layer": [0]}},
    "NemotronForCausalLM": {"num_key_value_heads": 2},
    "Qwen2_5OmniThinkerForConditionalGeneration": {"vision_start_token_id": 383},
    "Qwen3OmniMoeThinkerForConditionalGeneration": {"vision_start_token_id": 383},
    "Qwen4ForCausalLM": {"indexer_kv_heads": 1},
    "Qwen4ForConditionalGeneration": {"text_config": {"indexer_kv_heads": 1}},
    "Qwen4MoeForCausalLM": {"indexer_kv_heads": 1},
    "Qwen4MoeForConditionalGeneration": {"text_config": {"indexer_kv_heads": 1}},
    "RecurrentGemmaForCausalLM": {"block_types": ["recurrent", "attention"]},
    "RwkvForCausalLM": {"rescale_every": 1},  # so that two layers are enough for it to rescale one
    "Step3p7ForConditionalGeneration": {"text_config": {"sliding_window": 8}},
    "SwinForImageClassification": _SWIN,
    "Swinv2ForImageClassification": _SWIN,
    "Wav2Vec2BertForCTC": {"vocab_size": 384},
    "Wav2Vec2ConformerForCTC": {"vocab_size": 384},
}
