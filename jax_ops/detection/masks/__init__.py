"""Instance masks: pasting them into images, cropping training targets, and measuring them."""
