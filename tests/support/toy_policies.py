"""Policies for the toy plugins' rig, and observations to query them with."""

import numpy as np
import torch

from etude_core.encoders.frame_cache import preprocess_frames
from etude_core.transport.messages import Demonstrations, Observation, Pretrain
from etude_core.vision import thumbnails
from etude_policy.models.keypoint_encoder import KeypointEncoder
from examples.plugins import toy_plugins
from tests.support.toy_workspace import INSTRUCTION
from tests.support.trainer_factory import load_policy, make_config, pretrain_policy

HOME_POSE = np.array([toy_plugins.RADIUS, 0.0])


def list_demo_names(workspace):
    return [summary.episode for summary in workspace.list_demonstrations()]


def get_robot_spec(workspace):
    return workspace.episodes.load(list_demo_names(workspace)[0]).header.spec


def pretrain_toy_policy(sources, encoder_name, name, steps=20, **fields):
    """Pretrain the model `ENCODER_NAME-NAME` unless it exists, and return its request."""
    values = {"sac.batch_size": 32, "sac.utd_ratio": 1, "sac.actor_learning_rate": 1e-3, "sac.actor_ema_rate": 1}
    config = make_config(encoder_name, values)
    demonstrations = Demonstrations(list_demo_names(sources.workspace))
    request = Pretrain(f"{encoder_name}-{name}", None, demonstrations, steps, config=config, **fields)
    if not sources.workspace.get_model_path(request.model).exists():
        pretrain_policy(sources, request)
    return request


def render_frame(left):
    """Return a frame with a red rectangle at column `left`. Its texture prevents ties between heatmap cells."""
    image = np.random.default_rng(0).integers(85, 95, (48, 64, 3), np.uint8)
    image[12 + left // 4 : 26 + left // 4, left : left + 12] = (250, 40, 20)
    return image


def request_actions(runner, workspace, episode, image, state=HOME_POSE):
    """Return the runner's actions [chunk_ticks, action_dim] for one observation of an evaluation episode."""
    observation = Observation(
        robot="robot",
        episode=episode,
        spec=get_robot_spec(workspace),
        instruction=INSTRUCTION,
        purpose="evaluation",
        seed=0,
        step=0,
        images={"eye": image},
        state=tuple(state),
        pose=tuple(state),
        generation=0,
        first_step=5,
        is_blocking=True,
    )
    return runner.handle_observation(observation).actions


def _randomize_layout_encoder(encoder, encode_image):
    encoder.set_reference_frame(INSTRUCTION.task_digest, encode_image(render_frame(20))[None])
    encoder.pose_offset_matrix[:2] = 60 * torch.eye(2)
    encoder.pose_offset_matrix[2:].normal_(std=0.02)
    encoder.task_is_rigid.fill_(True)
    features = np.array([encode_image(render_frame(left)) for left in range(0, 40, 4)])
    pooled = thumbnails.compute_pooled_features(features)
    encoder.change_pca.fit(pooled - pooled[0])
    differences = (pooled - pooled[5])[:, -thumbnails.POOLED_THUMBNAIL_DIM :]
    encoder.demo_layout_pca.fit(differences)
    encoder.task_layout_pca.fit(differences[:4])


def _randomize_keypoint_encoder(encoder):
    """Make each keypoint half visible, so that both the first and the present frame affect its position."""
    detector = encoder.detector
    detector.is_active.fill_(True)
    head = detector.networks[0].head
    head.weight.normal_(std=2)
    frames = preprocess_frames({"eye": render_frame(20)}, detector.spec.image_size_px, {})
    head.bias -= detector(torch.tensor(frames)[None], 0)[0, 0, :, 2].logit(1e-6) / 2
    encoder.keypoint_mean.normal_(std=0.1)
    encoder.position_scale.fill_(0.5)


def save_sensitive_policy(sources, encoder_name):
    """Save a policy whose actions depend on every input, and return its path in the workspace."""
    request = pretrain_toy_policy(sources, encoder_name, "dsrl", 200, head="dsrl")
    policy = load_policy(sources, f"models/{request.model}.safetensors")
    encoder = policy.observation_encoder
    torch.manual_seed(0)
    with torch.no_grad():
        if isinstance(encoder, KeypointEncoder):
            _randomize_keypoint_encoder(encoder)
            for first_layer in (policy.actor.net[0], policy.flow.context[0]):
                first_layer.weight[:, encoder.layout.visual].normal_(std=0.3)
        else:
            _randomize_layout_encoder(encoder, sources.feature_cache.encoders.encode_image)
        policy.actor.net[6].weight.normal_(std=0.1)
    path = f"models/{request.model}-sensitive.safetensors"
    policy.save(sources.workspace.root / path)
    return path
