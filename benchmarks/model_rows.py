"""The rows of `models.py` that the manual publishes, by group, each with what it runs."""

# ruff: noqa: RUF001

_IMAGE_MODELS = {
    "resnet50:f32": "ResNet-50 in f32",
    "convnext_tiny": "ConvNeXt-T",
    "vgg16": "VGG-16",
    "mobilenetv3_large_100": "MobileNetV3",
    "efficientnet_b0": "EfficientNet-B0",
    "regnety_032": "RegNetY-3.2GF",
    "inception_v3": "Inception v3",
    "densenet121": "DenseNet-121",
    "vit_base_patch16_224": "ViT-B",
    "swin_tiny_patch4_window7_224": "Swin-T",
    "mixer_b16_224": "Mixer-B",
}

GROUPS = {
    "inference": {
        "gpt2": "GPT-2, 8 × 1,024 tokens",
        "bert": "BERT-base, 16 × 512 tokens",
        "llama_block": "A block of Llama 3 8B, 2 × 2,048 tokens",
        "vit_b": "ViT-B, 32 images",
        "resnet50": "ResNet-50, 64 images",
    },
    "decoding": {
        "llama_token": "Llama 3.2 1B, decoding 1 sequence",
        "llama_32_tokens": "Llama 3.2 1B, decoding 32 sequences",
    },
    "training": {
        "llama_layers:train:amp": "Training 4 layers of Llama 3.2 1B, 2 × 4,096 tokens",
        "gpt2:train:amp": "Training GPT-2, 8 × 1,024 tokens",
        "gpt2_dropout:train:amp": "Training GPT-2 with dropout",
        "timm/vit_base_patch16_224:train:amp": "Training ViT-B, 64 images",
        "timm/resnet50:train:amp": "Training ResNet-50, 64 images",
    },
    "timm": {
        f"timm/{name}{flag}": f"{model}, channels {layout}"
        for name, model in _IMAGE_MODELS.items()
        for flag, layout in (("", "first"), (":last", "last"))
    },
}
MODELS = {name: about for rows in GROUPS.values() for name, about in rows.items()}
