"""Select: from scored samples to the ones worth training on."""
