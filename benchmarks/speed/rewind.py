"""The reward of ReWiND (arXiv 2505.10911) in plain torch: DINOv2-base and a transformer of its size, untrained."""

import torch
from torch import nn
from transformers import Dinov2Config, Dinov2Model

from benchmarks.speed import workload

CROP_SIZE_PX = 224
CLIP_FRAMES = 16
HIDDEN_DIM = 512
TEXT_FEATURES = 384
REPEAT_COUNT = 21


@torch.inference_mode()
def measure_reward_step(device: str) -> float:
    """Return the median ms to score one new frame. The instruction and the earlier frames are already encoded."""
    torch.set_default_device(device)
    encoder = Dinov2Model(Dinov2Config(image_size=518)).eval()  # the other defaults are those of the base model
    embed_frames = nn.Linear(encoder.config.hidden_size, HIDDEN_DIM)
    embed_text = nn.Linear(TEXT_FEATURES, HIDDEN_DIM)
    layer = nn.TransformerEncoderLayer(HIDDEN_DIM, 8, 2048, batch_first=True)
    transformer = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).eval()
    head = nn.Sequential(nn.Linear(HIDDEN_DIM, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 1), nn.Sigmoid())
    causal_mask = nn.Transformer.generate_square_subsequent_mask(1 + CLIP_FRAMES)
    first_frame_embedding = torch.randn(HIDDEN_DIM)
    text = torch.randn(1, TEXT_FEATURES)
    features = torch.randn(workload.SCORED_STEP + 1, encoder.config.hidden_size)
    image = workload.make_frames()[workload.CAMERAS[0]]
    top = (workload.HEIGHT - CROP_SIZE_PX) // 2
    left = (workload.WIDTH - CROP_SIZE_PX) // 2

    def score_frame() -> float:
        pixels = torch.tensor(image[top : top + CROP_SIZE_PX, left : left + CROP_SIZE_PX]).permute(2, 0, 1) / 127.5 - 1
        features[-1] = encoder(pixels[None]).pooler_output[0]
        clip = embed_frames(features[torch.linspace(0, workload.SCORED_STEP, CLIP_FRAMES).long()])
        clip[0] += first_frame_embedding
        return float(head(transformer(torch.cat([embed_text(text), clip])[None], causal_mask, is_causal=True)[0, -1]))

    return workload.measure_median_ms(score_frame, REPEAT_COUNT)


if __name__ == "__main__":
    workload.run_named_function(measure_reward_step)
