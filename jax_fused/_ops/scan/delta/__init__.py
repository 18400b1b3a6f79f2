"""The gated delta rule (Yang et al., 2025), and KDA (Kimi Team, 2025), which decays by channel."""
