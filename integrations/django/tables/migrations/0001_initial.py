from django.db import migrations, models

from ..models import DigestField


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="Version",
            fields=[
                ("id", DigestField(primary_key=True, serialize=False)),
                ("version", models.BigIntegerField()),
                ("whole_version", models.BigIntegerField()),
                ("previous_version", models.BigIntegerField()),
                ("previous_whole_version", models.BigIntegerField()),
                ("written_at", models.BigIntegerField()),
            ],
            options={"db_table": "userlock_versions", "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("id", DigestField(primary_key=True, serialize=False)),
                ("run", models.BigIntegerField()),
                ("payload", DigestField()),
                ("answer", models.BinaryField(null=True)),
                ("expires_at", models.BigIntegerField()),
            ],
            options={"db_table": "userlock_receipts", "default_permissions": ()},
        ),
    )
